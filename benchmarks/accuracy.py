"""KL divergence at 4 bits, beside other quantizers, on several kinds of text.

    pip install llmcompressor auto-round gguf
    python benchmarks/accuracy.py FOLDER --text prose=a.txt --text code=b.txt

Every tool calibrates on the same token ids: trtkit's default text. The peers' rounded weights run in transformers, in
float32, and trtkit's checkpoints on its own kernels. A FOLDER is for one model and one set of texts, and the rows that
it already has are kept. AutoRound takes hours without a GPU.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from peers import quantizers
from peers.chart import accuracy_chart
from peers.install import Installation
from transformers import AutoModelForCausalLM, AutoTokenizer

from trtkit import LLM
from trtkit.convert.model import open_model
from trtkit.measure.onednn import gemms_in_onednn
from trtkit.model.weights import inventory
from trtkit.progress import counted
from trtkit.quantize import quantize
from trtkit.quantize.tuning.data import with_own_text
from trtkit.storage.source import locate

TITLES = {
    "int4": "trtkit int4, untuned (ModelOpt's rounding)",
    "gptq": "llm-compressor GPTQ, groups of 32",
    "auto_round": "AutoRound, groups of 32",
    "iq4_nl": "llama.cpp IQ4_NL, importance matrix",
    "iq4_xs": "llama.cpp IQ4_XS, importance matrix",
    "q4_k_m": "llama.cpp Q4_K_M, importance matrix",
    "tuned": "trtkit int4 --bits 4.5",
}
IN_256S = "iq4_xs", "q4_k_m"  # only for models whose widths are multiples of 256
WINDOWS, WINDOW_LEN = 8, 512


def float_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager").eval()


class Judge:
    """Keeps the source's last hidden states, from which its head gives the logits again."""

    def __init__(self, name, texts, tokenizer, cache):
        self.windows = {}
        for kind, path in texts.items():
            tokens = tokenizer(Path(path).read_text(encoding="utf-8")[:100_000], add_special_tokens=False).input_ids
            self.windows[kind] = torch.tensor(tokens[: WINDOWS * WINDOW_LEN]).view(WINDOWS, WINDOW_LEN)
        source = float_model(name)
        self.head, self.divisor = source.lm_head, getattr(source.config, "logits_scaling", 1)
        if not cache.exists():
            with torch.no_grad():
                hidden = {kind: source.model(x, use_cache=False).last_hidden_state for kind, x in self.windows.items()}
            torch.save(hidden, cache)
        self.hidden = torch.load(cache)

    @torch.no_grad()
    def mean_kl(self, logits_of):
        found = dict.fromkeys(self.windows, 0.0)
        work = [(kind, index) for kind in self.windows for index in range(WINDOWS)]
        for kind, index in counted(work, "Measuring", len(work)):
            expected = (self.head(self.hidden[kind][index]) / self.divisor).log_softmax(-1)
            logprobs = logits_of(self.windows[kind][index]).log_softmax(-1)
            found[kind] += float((expected.exp() * (expected - logprobs)).sum(-1).mean()) / WINDOWS
        return found


def calibration_text(options):
    path = options.folder / "calibration.json"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            texts = with_own_text(open_model(locate(options.model)), None, Path(scratch))
        path.write_text(json.dumps(texts.windows))
    return json.loads(path.read_text())


def peer_row(round_weights, options, judge):
    model = float_model(options.model)
    bits = round_weights(model, calibration_text(options))
    model = model.float().cpu()
    return {"bits": bits, "kl": judge.mean_kl(lambda window: model(window[None], use_cache=False).logits[0])}


def own_row(key, options, judge, **tuning):
    checkpoint = options.folder / key
    if not checkpoint.exists():
        quantize(options.model, checkpoint, quant="int4", layers="all", **tuning)
    with LLM(checkpoint, device="cpu") as llm:
        kl = judge.mean_kl(lambda window: torch.from_numpy(llm.logits(window.tolist())))
        return {"bits": llm.recipe.mean_bits(inventory(llm.spec).values(), "bfloat16"), "kl": kl}


def measure(key, options, judge, tokenizer):
    match key:
        case "int4":
            return own_row(key, options, judge)
        case "tuned":
            return own_row(key, options, judge, bits=4.5)
        case "iq4_nl" | "iq4_xs" | "q4_k_m":
            library = Installation(options.folder, "llama.cpp").built_libraries() / "libggml-base.so"
            cache = options.folder / "importance.pt"
            round_weights = partial(quantizers.llama_cpp, library=library, file_type=key.upper(), cache=cache)
        case "gptq":
            round_weights = partial(quantizers.llm_compressor_gptq, tokenizer=tokenizer)
        case "auto_round":
            round_weights = partial(quantizers.auto_round, tokenizer=tokenizer)
    return peer_row(round_weights, options, judge)


@gemms_in_onednn()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", action="append", required=True, metavar="KIND=FILE")
    parser.add_argument("--only", nargs="+", choices=TITLES, default=[key for key in TITLES if key not in IN_256S])
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    texts, tokenizer = dict(x.split("=", 1) for x in options.text), AutoTokenizer.from_pretrained(options.model)
    judge = Judge(options.model, texts, tokenizer, options.folder / "hidden.pt")
    rows = {}
    for key in options.only:
        path = options.folder / f"{key}.json"
        if not path.exists():
            path.write_text(json.dumps(measure(key, options, judge, tokenizer)))
        rows[TITLES[key]] = json.loads(path.read_text())

    print("| Method | Bits |", " | ".join(texts), "| Geometric mean |")
    print("|---" * (len(texts) + 3) + "|")
    for title, row in rows.items():
        figures = [*row["kl"].values(), geometric_mean(row["kl"].values())]
        print(f"| {title} | {row['bits']:.2f} |", " | ".join(f"{kl:.3f}" for kl in figures), "|")
    (options.folder / "accuracy.svg").write_text(accuracy_chart(rows, Path(options.model).name, TITLES["tuned"]))


if __name__ == "__main__":
    main()
