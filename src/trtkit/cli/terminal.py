"""What `trtkit run` prints: one streamed reply, the results of many requests, or a conversation."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from typing import Any

from trtkit.cli.prompt_file import Entry
from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.progress import counted, note
from trtkit.runtime.outputs import CompletionOutput, RequestOutput
from trtkit.runtime.params import SamplingParams


@dataclass(frozen=True)
class Runner:
    llm: LLM
    raw: bool
    system: str | None
    lora: str | None = None  # the adapter of every request

    def __post_init__(self) -> None:
        if self.system is not None and not self._chats:
            raise TrtkitError("--system needs a chat template, and either the model has none or --raw turns it off.")

    def stream(self, entry: Entry) -> str:
        """Prints one reply as it comes, then its speed, and returns its text."""
        started, times, texts = time.perf_counter(), [], []
        pieces = self.llm.generate(self._dressed(entry.prompt), entry.params, stream=True, lora=self.lora)
        with closing(pieces):
            for piece in pieces:
                times.append(time.perf_counter())
                texts.append(self._shown(piece.outputs[0], end=" "))
                print(texts[-1], end="", flush=True)
        print(flush=True)
        if piece.error:
            raise TrtkitError(piece.error)

        speed = f"{len(piece.prompt_token_ids)} prompt tokens in {times[0] - started:.2f} s, {len(times)} generated"
        if len(times) > 1:
            speed += f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
        if piece.outputs[0].finish_reason == "length":
            limit = "--max-tokens" if len(times) == entry.params.max_tokens else "the engine's length limit"
            speed += f", ended by {limit}"
        note(f"[{speed}]")
        return "".join(texts)

    def batch(self, entries: Sequence[Entry], as_json: bool) -> None:
        """Prints the results in the order of the requests."""
        started, generated, refused = time.perf_counter(), 0, 0
        prompts = [self._dressed(entry.prompt) for entry in entries]
        with closing(self.llm.generate_each(prompts, [entry.params for entry in entries], lora=self.lora)) as results:
            # At a terminal the results themselves show the progress, and a bar would be painted over them.
            shows_bar = len(entries) > 1 and not sys.stdout.isatty()
            for result in counted(results, "Generating", len(entries)) if shows_bar else results:
                refused += result.error is not None
                for output in result.outputs:
                    generated += len(output.token_ids)
                    print(_json_line(result, output) if as_json else self._shown(output), flush=True)
        seconds = time.perf_counter() - started
        note(f"[{generated} tokens generated in {seconds:.2f} s, {generated / seconds:.1f} tokens/s]")
        if refused:
            raise TrtkitError(f"{refused} of {len(entries)} prompts were refused, for the reasons above.")

    def converse(self, params: SamplingParams) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and history)

        what = "Chat" if self._chats else "Each line is continued as raw text"
        note(f"{what}. /clear starts again, Ctrl-C stops a reply, /exit or Ctrl-D leaves.")
        history: list[dict[str, str]] = []
        while (line := _next_line()) != "/exit":
            if line == "/clear":
                history = []
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    reply = self.stream(Entry({"messages": asked} if self._chats else {"prompt": line}, params))
                    history = [*asked, {"role": "assistant", "content": reply}]
                except KeyboardInterrupt:
                    note("\n[stopped; this turn is forgotten]")
                except TrtkitError as error:
                    note(f"{error} /clear forgets the conversation." if history else str(error))

    @property
    def _chats(self) -> bool:
        return not self.raw and self.llm.tokenizer is not None and self.llm.tokenizer.has_chat_template

    def _dressed(self, prompt: dict[str, Any]) -> dict[str, Any]:
        """Text becomes the user's turn, and a conversation without a system message gets ours."""
        if self._chats and prompt.get("prompt") is not None:
            prompt = prompt | {"prompt": None, "messages": [{"role": "user", "content": prompt["prompt"]}]}
        match prompt.get("messages"):
            case [{"role": role}, *_] as messages if role not in ("system", "developer") and self.system is not None:
                return prompt | {"messages": [{"role": "system", "content": self.system}, *messages]}
        return prompt

    def _shown(self, output: CompletionOutput, end: str = "") -> str:
        return output.text if self.llm.tokenizer else " ".join(map(str, output.token_ids)) + end


def _json_line(result: RequestOutput, output: CompletionOutput) -> str:
    line: dict[str, Any] = {
        "index": result.index,
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
        "prompt_tokens": len(result.prompt_token_ids),
    }
    if output.reasoning or output.tool_calls:
        line |= {key: value for key, value in output.message.items() if key != "role"}
    if output.logprobs is not None:
        line["logprobs"] = [asdict(entry) for entry in output.logprobs]
    if result.prompt_logprobs is not None:
        line["prompt_logprobs"] = [entry and asdict(entry) for entry in result.prompt_logprobs]
    if result.error:
        line["error"] = result.error
    return json.dumps(line)


def _next_line() -> str:
    try:
        return input(">>> ").strip()
    except EOFError:
        print()
        return "/exit"
