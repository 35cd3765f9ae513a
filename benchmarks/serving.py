"""Both servers under concurrent streaming clients, beside `LLM.generate` and llama.cpp's server.

python benchmarks/serving.py [--llama-server PROGRAM --gguf FILE] [--model MODEL] [--clients 16 1] [--rounds N]

FILE is the same model in Q8_0, from llama.cpp's convert_hf_to_gguf.py. Needs the aiohttp package. Each client sends
its next request when its last is answered, and each round has new prompts, so that no prefix is reused.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from operator import truediv
from pathlib import Path

import aiohttp

from trtkit import LLM, SamplingParams
from trtkit.kernels.cpu import default_threads
from trtkit.serve import export_triton

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.servers import HOST, events, free_ports, openai_server, started, triton_server

# One token each, in any English vocabulary.
WORDS = ["time", "year", "people", "way", "day", "thing", "life", "child", "world", "school", "state", "family"]


def new_prompts(count, length):
    return ["".join(f" {word}" for word in random.choices(WORDS, k=length)) for _ in range(count)]


def through_library(llm, prompts, clients, reply):
    """As many prompts at once as there are clients. It has no first token to time."""
    params, began = SamplingParams(max_tokens=reply, temperature=0, ignore_eos=True), time.perf_counter()
    for first in range(0, len(prompts), clients):
        llm.generate(prompts[first : first + clients], params)
    return len(prompts) * reply / (time.perf_counter() - began), None


def through_server(server, is_triton, prompts, clients, reply):
    path, key = ("/v2/models/ensemble/generate_stream", "text_input") if is_triton else ("/v1/completions", "prompt")
    body = {"max_tokens": reply, "temperature": 0, "ignore_eos": True, "stream": True}
    if not is_triton:
        body["stream_options"] = {"include_usage": True}
    waiting, first_tokens, last_events = iter(prompts), [], []

    async def client(session):
        for prompt in waiting:
            sent = time.perf_counter()
            async with session.post(f"http://{HOST}:{server.ports['http']}{path}", json=body | {key: prompt}) as answer:
                text = await answer.content.readline()
                first_tokens.append(time.perf_counter() - sent)
                text += await answer.read()
            last_events.append(events(text[-2000:].decode(errors="ignore"))[-1])

    async def all_clients():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            began = time.perf_counter()
            await asyncio.gather(*(client(session) for _ in range(clients)))
            return time.perf_counter() - began

    seconds = asyncio.run(all_clients())
    for last in last_events:
        is_whole = last["finish_reason"] == "length" if is_triton else last["usage"]["completion_tokens"] == reply
        assert is_whole, json.dumps(last)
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
    options = parser.parse_args()

    with ExitStack() as stack:
        llm = stack.enter_context(LLM(options.model, quant="int8", layers="all", prompt_lookup=False))
        repository = export_triton(
            llm.folder, Path(stack.enter_context(tempfile.TemporaryDirectory())) / "models", prompt_lookup=False
        )
        servers = {
            "trtkit serve": openai_server(llm.folder, "--no-prompt-lookup"),
            "Triton": triton_server(repository.folder),
        }
        if options.llama_server:
            servers |= {f"llama-server, flash attention {x}": llama_server(options, x) for x in ("on", "off")}
        ways = {"LLM.generate": partial(through_library, llm)}
        for name, server in servers.items():
            ways[name] = partial(through_server, stack.enter_context(server), name == "Triton")
        for way in ways.values():
            way(new_prompts(2, options.prompt), 2, 4)

        print(f"{options.model} on {llm.device}, {options.prompt}+{options.reply} tokens; medians of {options.rounds}")
        print("| Clients | Through | Tokens/s | Share of the first | First token, ms |\n|---|---|---|---|---|")
        for clients in options.clients:
            results = {name: [] for name in ways}
            for _ in range(options.rounds):
                prompts = new_prompts(clients * options.requests, options.prompt)
                for name, way in ways.items():
                    results[name].append(way(prompts, clients, options.reply))
            rates = {name: [rate for rate, _ in rounds] for name, rounds in results.items()}
            for name, rounds in results.items():
                wait = f"{1000 * statistics.median(x for _, x in rounds):.0f}" if rounds[0][1] else ""
                # Round by round, since the machine's own speed drifts by more than the servers cost.
                share = statistics.median(map(truediv, rates[name], rates["LLM.generate"]))
                rate = statistics.median(rates[name])
                print(f"| {clients} | {name} | {rate:.0f} | {share:.0%} | {wait} |", flush=True)


if __name__ == "__main__":
    main()
