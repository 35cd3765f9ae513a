"""The command that generates text."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trtkit.cli.options import Model, count, engine_options, named_loras, sampling
from trtkit.errors import TrtkitError


@engine_options(without=("logits", "loras"))
def run(
    model: Model,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="Without one: a chat at a terminal, else the standard input.")
    ] = None,
    input_file: Annotated[
        Path | None, Option("--input", metavar="FILE", help="A prompt a line, or JSON Lines. - is the standard input.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="The chat's system message.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each request.")] = False,
    lora: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]ADAPTER", help='A PEFT LoRA adapter. Repeatable, for lines of --input with a "lora".'),
    ] = None,
    max_tokens: Annotated[int, count("The longest reply.", "Sampling")] = 512,
    temperature: Annotated[
        float | None, sampling("0 (greedy) by default, or 1 with --top-k, --top-p, --min-p or --seed.")
    ] = None,
    top_k: Annotated[int | None, sampling("Keep the N likeliest tokens.", "N")] = None,
    top_p: Annotated[float | None, sampling("Keep the fewest tokens that hold this much probability.")] = None,
    min_p: Annotated[float | None, sampling("Keep tokens with at least this fraction of the top probability.")] = None,
    seed: Annotated[int | None, sampling("Makes sampled replies repeatable.", "N")] = None,
    repetition_penalty: Annotated[float, sampling("Above 1, discourages tokens of the prompt and reply.")] = 1.0,
    presence_penalty: Annotated[float, sampling("Taken from the logit of each token of the reply.")] = 0.0,
    frequency_penalty: Annotated[float, sampling("The same, for each time that it occurs.")] = 0.0,
    stop: Annotated[list[str] | None, sampling("End the reply before this text. May be repeated.", "TEXT")] = None,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Go on past end tokens.", rich_help_panel="Sampling")
    ] = False,
    logprobs: Annotated[int | None, sampling("With --json: log-probabilities, with N alternatives.", "N")] = None,
    **options: Any,
) -> None:
    """Generate text. Downloads, converts, quantizes and builds first if need be, once."""
    from trtkit.cli.prompt_file import STDIN, Entry, read_entries, read_text
    from trtkit.cli.terminal import Runner
    from trtkit.llm import LLM
    from trtkit.runtime.params import SamplingParams

    given = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed}
    randomness: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=float(bool(randomness)) if temperature is None else temperature,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        stop=stop or (),
        ignore_eos=ignore_eos,
        logprobs=logprobs,
        **randomness,
    )
    if logprobs is not None and not as_json:
        raise TrtkitError("--logprobs needs --json.")
    if input_file and prompt is not None:
        raise TrtkitError("Give a prompt or --input, not both.")
    if prompt is None and not input_file and not sys.stdin.isatty():
        prompt = read_text(STDIN).rstrip("\n")
    entries = read_entries(input_file, params) if input_file else []
    if prompt is not None:
        entries = [Entry({"prompt": prompt}, params)]
    if as_json and not entries:
        raise TrtkitError("--json needs a prompt or --input.")

    logits = any((entry.params.logprobs, entry.params.prompt_logprobs) != (None, None) for entry in entries)
    loras = named_loras(lora or [], may_be_unnamed=True)
    lines_choose = any("lora" in entry.prompt for entry in entries)
    if len(loras) > 1 and not lines_choose:
        raise TrtkitError('Give one --lora, or choose among them with "lora": NAME in the lines of --input.')
    with LLM(model, logits=logits, loras=loras, **options) as llm:
        runner = Runner(llm, raw, system, None if lines_choose else next(iter(loras), None))
        if not entries:
            runner.converse(params)
        elif input_file or as_json:
            runner.batch(entries, as_json)
        else:
            runner.stream(entries[0])
