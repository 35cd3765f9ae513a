"""Times `trtkit report` beside a plain transformers script that computes the same headline figures.

python benchmarks/report.py --text wiki.test.raw
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WINDOWS, LENGTH = 8, 512


def plain_script(model, text):
    """Loads the model twice, rounds one copy's FFN to INT8 with torch alone, and compares them a window at a time."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.pytorch_utils import Conv1D

    torch.set_grad_enabled(False)
    tokens = AutoTokenizer.from_pretrained(model)(text.read_text()[:100_000], add_special_tokens=False).input_ids
    source, rounded = (AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32) for _ in range(2))
    for name, module in rounded.named_modules():
        if ".mlp." in name and isinstance(module, torch.nn.Linear | Conv1D):
            scales = module.weight.abs().amax(0 if isinstance(module, Conv1D) else 1, keepdim=True) / 127
            module.weight.data = (module.weight / scales).round() * scales
    losses, kls, agreements = [], [], []
    for window in torch.tensor(tokens[: WINDOWS * LENGTH]).view(WINDOWS, 1, LENGTH):
        p, q = (network(window, use_cache=False).logits[0, :-1].log_softmax(-1) for network in (source, rounded))
        losses.append(torch.nn.functional.nll_loss(q, window[0, 1:]))
        kls.append((p.exp() * (p - q)).sum(-1).mean())
        agreements.append((p.argmax(-1) == q.argmax(-1)).float().mean())
    loss, kl, agreement = (torch.stack(values).mean() for values in (losses, kls, agreements))
    figures = {"perplexity": loss.exp().item(), "kl_mean": kl.item(), "top1_agreement": agreement.item()}
    print(json.dumps({"candidates": [figures]}))


def timed(label, command, environment):
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *command], env=environment, capture_output=True, check=True).stdout
    first = json.loads(output)["candidates"][0]
    seconds = time.perf_counter() - start
    print(f"{label:36} {seconds:6.1f} s   perplexity {first['perplexity']:.3f}   KL {first['kl_mean']:.6f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--whole", action="store_true", help="time the whole default report, from an empty cache")
    parser.add_argument("--plain", action="store_true", help="be the plain script")
    args = parser.parse_args()
    if args.plain:
        plain_script(args.model, args.text)
        return
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"TRTKIT_HOME": scratch}
        report = ["-m", "trtkit", "report", args.model, "-o", f"{scratch}/report", "--json"]
        if args.whole:
            timed("whole report, empty cache", report, environment)
            return
        quick = [*report, "--quick", "--quant=int8", f"--text={args.text}"]
        timed("--quick, empty cache", quick, environment)
        timed("plain script", [__file__, "--plain", f"--model={args.model}", f"--text={args.text}"], environment)
        timed("--quick, engine and kernels cached", quick, environment)


if __name__ == "__main__":
    main()
