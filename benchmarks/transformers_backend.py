"""The `transformers` backend beside transformers' own `generate`: greedy, one request and a batch of uneven prompts.

python benchmarks/transformers_backend.py [MODEL ...] [--quants none int8 int4] [--device cpu] [--cpu-time]

Each figure is new tokens a second over the whole call, prompts included, and the best of its runs.
"""

import argparse
import random
import time

import torch
import transformers

from trtkit import LLM, SamplingParams

MODELS = ["EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPT_LENGTHS = {"1 request": [64], "8 requests": [16, 24, 32, 40, 48, 56, 64, 72]}


def with_generate(model, dtype, device):
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device)

    def run(prompts, count):
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        network.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths).tolist()

    return run


def with_backend(model, quant, device):
    layers = None if quant == "none" else "all"
    llm = LLM(model, backend="transformers", quant=quant, layers=layers, device=device)
    return lambda prompts, count: llm.generate(
        prompts, SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
    )


def speed(run, lengths, arguments, generator):
    clock, seconds = time.process_time if arguments.cpu_time else time.perf_counter, []
    for _ in range(arguments.runs):
        prompts = [generator.choices(range(1000, 20000), k=length) for length in lengths]  # so no prefix is reused
        started = clock()
        run(prompts, arguments.tokens)
        seconds.append(clock() - started)
    return len(lengths) * arguments.tokens / min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--quants", nargs="*", default=["none", "int8", "int4"])
    parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16"], help="for `generate`")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print(f"transformers {transformers.__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"| Model | Run by | {' | '.join(PROMPT_LENGTHS)} |\n|---|---|{'--:|' * len(PROMPT_LENGTHS)}")
    ways = [(f"`generate`, {dtype}", with_generate, dtype) for dtype in arguments.dtypes]
    ways += [(f"trtkit, `--quant {quant}`", with_backend, quant) for quant in arguments.quants]
    for model in arguments.models:
        for title, open_model, option in ways:
            run, generator = open_model(model, option, arguments.device), random.Random(0)
            run([[1000, 1001]], 2)
            speeds = (speed(run, lengths, arguments, generator) for lengths in PROMPT_LENGTHS.values())
            print(f"| {model} | {title} | {' | '.join(f'{own:.1f}' for own in speeds)} |", flush=True)
            del run


if __name__ == "__main__":
    main()
