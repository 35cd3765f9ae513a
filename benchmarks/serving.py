"""Both servers under concurrent streaming clients, beside `LLM.generate` and llama.cpp's server.

python benchmarks/serving.py [--llama-server PROGRAM --gguf FILE] [--model MODEL] [--clients 16 1] [--rounds N]
                             [--no-triton]

FILE is the same model in Q8_0, from llama.cpp's convert_hf_to_gguf.py. Needs the aiohttp package. Each client sends
its next request when its last is answered, and every request has a new prompt, so that no prefix is reused.

The rows with tools send each prompt as a conversation that declares two. Their `LLM.generate` gets the same tokens, and
all three reuse the blocks of the declarations. Their replies reach their length by `min_tokens`, as tools rule out
`ignore_eos`.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import truediv
from pathlib import Path
from typing import NamedTuple

import aiohttp

from trtkit import LLM, SamplingParams
from trtkit.kernels.cpu import default_threads
from trtkit.runtime.text.prompts import token_ids
from trtkit.serve import export_triton

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.servers import HOST, events, free_ports, openai_server, started, triton_server

# One token each, in any English vocabulary.
WORDS = ["time", "year", "people", "way", "day", "thing", "life", "child", "world", "school", "state", "family"]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [{"name": name, "parameters": PARAMETERS} for name in ("get_weather", "get_time")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
# The default model's own template has no place for tools.
TEMPLATE = """\
{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
PLAIN, WITH_TOOLS = "LLM.generate", "LLM.generate, with tools"


class Route(NamedTuple):
    path: str
    fields: Callable[[str, int], dict]  # from the prompt and the length of the reply
    is_whole: Callable[[dict, int], bool]  # from the last event and that length


def conversation(prompt):
    return {"messages": [{"role": "user", "content": prompt}], "tools": TOOLS}


def choices_route(path, fields):
    return Route(
        path,
        lambda prompt, reply: fields(prompt, reply) | {"max_tokens": reply, "stream_options": {"include_usage": True}},
        lambda last, reply: last["usage"]["completion_tokens"] == reply,
    )


COMPLETIONS = choices_route("/v1/completions", lambda prompt, reply: {"prompt": prompt, "ignore_eos": True})
CHAT = choices_route("/v1/chat/completions", lambda prompt, reply: conversation(prompt) | {"min_tokens": reply})
RESPONSES = Route(
    "/v1/responses",
    lambda prompt, reply: {
        "input": prompt,
        "tools": [{"type": "function", **function} for function in FUNCTIONS],
        "max_output_tokens": reply,
        "min_tokens": reply,
    },
    lambda last, reply: last["response"]["usage"]["output_tokens"] == reply,
)
TRITON = Route(
    "/v2/models/ensemble/generate_stream",
    lambda prompt, reply: {"text_input": prompt, "max_tokens": reply, "ignore_eos": True},
    lambda last, reply: last["finish_reason"] == "length",
)


def new_prompts(count, length):
    return ["".join(f" {word}" for word in random.choices(WORDS, k=length)) for _ in range(count)]


def through_library(llm, prompts, clients, reply, **length):
    """As many prompts at once as there are clients. It has no first token to time."""
    params, began = SamplingParams(max_tokens=reply, temperature=0, **length), time.perf_counter()
    for first in range(0, len(prompts), clients):
        llm.generate(prompts[first : first + clients], params)
    return len(prompts) * reply / (time.perf_counter() - began), None


def through_library_with_tools(llm, prompts, clients, reply):
    """The clock starts after the template and the tokenizer, so the servers' share pays for both."""
    tokens = [token_ids(conversation(prompt), llm.tokenizer, llm.engine.max_length) for prompt in prompts]
    return through_library(llm, tokens, clients, reply, min_tokens=reply)


def through_server(server, route, prompts, clients, reply):
    url = f"http://{HOST}:{server.ports['http']}{route.path}"
    body = {"temperature": 0, "stream": True}
    waiting, first_tokens, streams = iter(prompts), [], []

    async def client(session):
        for prompt in waiting:
            sent = time.perf_counter()
            async with session.post(url, json=body | route.fields(prompt, reply)) as answer:
                text = await answer.content.readline()
                first_tokens.append(time.perf_counter() - sent)
                text += await answer.read()
            streams.append(text)

    async def all_clients():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            began = time.perf_counter()
            await asyncio.gather(*(client(session) for _ in range(clients)))
            return time.perf_counter() - began

    seconds = asyncio.run(all_clients())
    for last in (events(text.decode())[-1] for text in streams):
        assert route.is_whole(last, reply), json.dumps(last)
    return len(prompts) * reply / seconds, statistics.median(first_tokens)


def llama_server(options, attention):
    ports, slots = free_ports("http"), max(options.clients)
    words = [options.llama_server, "-m", options.gguf, "--host", HOST, "--port", ports["http"], "--offline"]
    words += ["-t", default_threads(), "-np", slots, "-c", slots * (options.prompt + options.reply + 64)]
    return started([*words, "-fa", attention, "--cache-ram", 0], ports, "/health")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, nargs="+", default=[16, 1])
    parser.add_argument("--requests", type=int, default=2, help="of each client, in each round")
    parser.add_argument("--prompt", type=int, default=64)
    parser.add_argument("--reply", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-triton", action="store_true")
    options = parser.parse_args()

    with ExitStack() as stack:
        llm = stack.enter_context(LLM(options.model, quant="int8", layers="all", prompt_lookup=False))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (scratch / "tools.jinja").write_text(TEMPLATE)
        llm.tokenizer.set_chat_template(TEMPLATE)
        flags = ["--no-prompt-lookup", "--no-generation-config", "--chat-template", scratch / "tools.jinja"]
        ours = partial(through_server, stack.enter_context(openai_server(llm.folder, *flags)))
        ways = {PLAIN: partial(through_library, llm, ignore_eos=True), "trtkit serve": partial(ours, COMPLETIONS)}
        if not options.no_triton:
            repository = export_triton(llm.folder, scratch / "models", prompt_lookup=False)
            ways["Triton"] = partial(through_server, stack.enter_context(triton_server(repository.folder)), TRITON)
        for attention in ("on", "off") if options.llama_server else ():
            server = stack.enter_context(llama_server(options, attention))
            ways[f"llama-server, flash attention {attention}"] = partial(through_server, server, COMPLETIONS)
        ways[WITH_TOOLS] = partial(through_library_with_tools, llm)
        ways["trtkit serve, chat with tools"] = partial(ours, CHAT)
        ways["trtkit serve, Responses with tools"] = partial(ours, RESPONSES)
        for way in ways.values():
            way(new_prompts(2, options.prompt), 2, 4)

        print(f"{options.model} on {llm.device}, {options.prompt}+{options.reply} tokens; medians of {options.rounds}")
        print("| Clients | Through | Tokens/s | Share of LLM.generate | First token, ms |\n|---|---|---|---|---|")
        for clients in options.clients:
            results = {name: [] for name in ways}
            for _ in range(options.rounds):
                for name, way in ways.items():
                    prompts = new_prompts(clients * options.requests, options.prompt)
                    results[name].append(way(prompts, clients, options.reply))
            rates = {name: [rate for rate, _ in rounds] for name, rounds in results.items()}
            for name, rounds in results.items():
                wait = f"{1000 * statistics.median(x for _, x in rounds):.0f}" if rounds[0][1] else ""
                # Round by round, since the machine's own speed drifts by more than the servers cost.
                share = statistics.median(
                    map(truediv, rates[name], rates[WITH_TOOLS if name.endswith("with tools") else PLAIN])
                )
                rate = statistics.median(rates[name])
                print(f"| {clients} | {name} | {rate:.0f} | {share:.0%} | {wait} |", flush=True)


if __name__ == "__main__":
    main()
