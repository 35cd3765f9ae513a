"""How long a new process takes to show its help, and to print a first token, beside a minimal transformers script.

python benchmarks/startup.py [MODEL]
"""

import statistics
import subprocess
import sys
import time

from trtkit.cache import engine_for
from trtkit.storage.source import locate

PROMPT = "What is the capital of France?"
ROUNDS = 5
PEER = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1:]), flush=True)
"""


def seconds_to_first_byte(command):
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        first = time.perf_counter() - started
        _, errors = process.communicate()
    if process.returncode:
        sys.exit(errors.decode())
    return first, time.perf_counter() - started


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    trtkit = [sys.executable, "-m", "trtkit"]
    commands = {
        "trtkit --help": [*trtkit, "--help"],
        "trtkit run ENGINE": [*trtkit, "run", engine_for(model), PROMPT, "--max-tokens", "1"],
        "trtkit run MODEL, cached": [*trtkit, "run", model, PROMPT, "--max-tokens", "1"],
        "transformers, local folder": [sys.executable, "-c", PEER, locate(model).folder, PROMPT],
    }
    # Interleaved, after one round that warms the file cache and compiles the kernels.
    rounds = [[seconds_to_first_byte(command) for command in commands.values()] for _ in range(1 + ROUNDS)][1:]
    print(f"{model}: median seconds of {ROUNDS}, to the first output and to the exit")
    for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"  {name:28}", *(f"{statistics.median(column):6.2f}" for column in zip(*times, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
