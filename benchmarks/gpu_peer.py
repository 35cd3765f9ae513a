"""Times transformers in bfloat16 on random weights: decoding with a static cache and torch.compile, and prefill.

Started by gpu.py with a config. It compiles, says so, and times once it is told that the GPU is free.
"""

import json
import sys
import time
from statistics import median

import torch
import transformers

job = json.loads(sys.argv[1])
config = transformers.AutoConfig.for_model(**job["config"])
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prompt(length):
    return torch.randint(3, config.vocab_size, (1, length), device="cuda")


def generate(tokens):
    model.generate(
        prompt(job["input_len"]), max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False,
        cache_implementation="static", pad_token_id=0,
    )  # fmt: skip


def prefill(length):
    with torch.no_grad():
        model(prompt(length), logits_to_keep=1)


def seconds(work, size):
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work(size)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])


tokens = job["output_len"]
for _ in range(2):
    generate(tokens)
assert hasattr(model, "_compiled_call"), "transformers did not compile the decoding step"
print("ready", flush=True)
input()
result = {"decode_tokens_per_s": round((tokens - 1) / (seconds(generate, tokens) - seconds(generate, 1)), 1)}
for length in job["prefill_lens"]:
    result[f"prefill_{length}_tokens_per_s"] = round(length / seconds(prefill, length))
print(json.dumps(result))
