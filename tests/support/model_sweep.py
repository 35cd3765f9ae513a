"""Quantizes, runs and reports on a tiny model of each decoder-only type, and holds all three against transformers.

    HF_HUB_OFFLINE=1 PYTHONPATH=tests python -m support.model_sweep RESULTS.json [TYPE ...] [--again] [--models DIR]

Each outcome is saved as it comes, and a later call goes on with the types that have none. `--again` also repeats those
that were not right. The exit status is 1 if any is wrong or crashed, or fewer than 90% are right.
"""

import argparse
import gc
import io
import json
import math
import os
import tempfile
import time
import traceback
import warnings
import zlib
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

from support.any_model_checks import logits_of
from support.any_models import VOCABULARY, decoder_types, from_pretrained, save_tiny_model
from support.rounded_twins import int8_ffn, rounded_tensors, save_twin
from trtkit import LLM, SamplingParams
from trtkit.build.choice import runs_natively
from trtkit.convert.fallback import family_of
from trtkit.errors import TrtkitError
from trtkit.quantize import quantize
from trtkit.report import report
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.manifest import read_manifest
from trtkit.storage.source import locate

FORMATS = ("int8", "int4", "fp8", "nvfp4")
TEXT = "Sphinx of black quartz, judge my vow! 0123456789 = (x + y) * z; Jived fox nymph grabs quick waltz."
WINDOWS, LENGTH, PROMPT = 2, 24, 12  # a reply crosses the tiny models' windows and chunks
# Of the logits' standard deviation. Some CPU kernels round activations to 16 bits, and a wrong tensor gives about 2.
TOLERANCE = 0.02


# Large 4-bit matrices take 8-bit inputs, whose rounding a random model magnifies until it would hide a fault.
@mock.patch("trtkit.kernels.cpu.precision.FEWEST_BYTE_WEIGHTS", math.inf)
def check_type(source, scratch, quant=None):
    """Raises AssertionError where trtkit is wrong, and TrtkitError where it refuses. Returns what was measured."""
    described = family_of(locate(source))
    is_in_rank_files = described is not None and not described.family.keeps_hf_layout
    if is_in_rank_files:
        quant, checkpoint = "int8", quantize(source, scratch / "checkpoint")
        rounded = int8_ffn(source)
    else:
        quant = quant or FORMATS[zlib.crc32(source.name.encode()) % len(FORMATS)]
        checkpoint = quantize(source, scratch / "checkpoint", quant=quant, layers="all")
        rounded = rounded_tensors(source, checkpoint)
    assert rounded, "nothing was quantized"
    twin = _loaded(save_twin(source, rounded, scratch / "twin"))
    tokens = Tokenizer(source).encode(TEXT, add_special_tokens=False)
    windows = torch.tensor(tokens[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)
    unquantized = _loaded(source)
    fault = _error_of_a_wrong_tensor(twin, unquantized, windows[:1])
    if not is_in_rank_files and runs_natively(locate(checkpoint), read_manifest(checkpoint).recipe):
        _check_run(checkpoint, "transformers", twin, tokens, fault)
        _round_head(twin)
    kl = _check_report(checkpoint, scratch, logits_of(unquantized, windows), logits_of(twin, windows))
    return {"quant": quant, "kl": kl, **_check_run(checkpoint, "auto", twin, tokens, fault), "wrong_tensor": fault}


def _check_run(checkpoint, backend, twin, tokens, fault):
    expected, errors = logits_of(twin, torch.tensor([tokens[:LENGTH]])), {}
    limits = {"max_seq_len": 2 * LENGTH, "max_batch_size": 2}
    with LLM(checkpoint, backend=backend, device="cpu", prompt_lookup=False, **limits) as llm:
        params = SamplingParams(max_tokens=LENGTH - PROMPT, seed=0, ignore_eos=True, logprobs=20)
        [reply] = llm.generate([tokens[:PROMPT]], params)[0].outputs
        prefill, backend = llm.logits(tokens[:LENGTH]), llm.backend
        abilities = getattr(llm.engine.executor, "abilities", None)
    differences = np.abs(prefill - expected[0]).max(1)
    # A native engine rounds INT4's group scales to 16 bits, and a random model may magnify that at a position or two.
    has_rounded_scales = backend == "native" and read_manifest(checkpoint).recipe.quant == "int4"
    errors["prefill"] = _error(np.quantile(differences, 0.9) if has_rounded_scales else differences, expected)
    assert len(reply.token_ids) == LENGTH - PROMPT, f"its reply ended with {reply.finish_reason}"
    whole = torch.tensor([tokens[:PROMPT] + reply.token_ids])
    errors["decode"] = _decode_error(reply, logits_of(twin, whole)[0, PROMPT - 1 : -1])
    if errors["decode"] > TOLERANCE:
        # transformers itself may decode otherwise than it prefills: at a near tie, or if only replies have a window.
        errors |= {"decode_from_prefill": errors["decode"], "decode": _decode_error(reply, _generated(twin, whole))}

    bound = min(TOLERANCE, fault / 4)
    for stage in ("prefill", "decode"):
        assert errors[stage] < bound, f"on {backend}, its {stage} is off by {errors[stage]:.2g}, not {bound:.2g}"
    cache = "recomputes" if abilities and abilities.convention is None else "caches"
    return {"backend": backend, "cache": cache, **errors}


def _round_head(twin):
    """As a native engine does for `--layers all`."""
    [head] = (module for name, module in twin.named_modules() if name.rpartition(".")[2] == "lm_head")
    scales = head.weight.abs().amax(1, keepdim=True) / 127
    head.weight = torch.nn.Parameter((head.weight / scales).round() * scales)


def _loaded(folder):
    config = json.loads((folder / "config.json").read_text())
    is_capped = config.get("text_config", config).get("attn_logit_softcapping")  # only eager attention applies that
    return from_pretrained(folder, **({"attn_implementation": "eager"} if is_capped else {}))


def _error(differences, expected):
    """The worst logit at the worst position."""
    return float(np.abs(differences).max() / expected[expected > -1e4].std())  # some models rule tokens out


def _decode_error(reply, logits):
    steps = zip(torch.tensor(logits).log_softmax(1).numpy(), reply.logprobs, strict=True)
    return _error(np.array([row[token] - found for row, step in steps for token, found in step.top.items()]), logits)


def _generated(twin, whole):
    """The logits that `generate` meets when it is made to give this reply."""
    output = twin.generate(
        input_ids=whole[:, :PROMPT],
        max_new_tokens=LENGTH - PROMPT,
        eos_token_id=[VOCABULARY],
        do_sample=False,
        prefix_allowed_tokens_fn=lambda _, tokens: [int(whole[0, len(tokens)])],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).numpy()


def _check_report(checkpoint, scratch, unquantized, rounded):
    """Returns the relative error of its KL."""
    (scratch / "text.txt").write_text(TEXT)
    found = report(checkpoint, scratch / "report", text=scratch / "text.txt", windows=WINDOWS, window_len=LENGTH)
    [candidate] = found.candidates
    p, q = (torch.tensor(logits[:, :-1]).double().log_softmax(-1) for logits in (unquantized, rounded))
    kl = float((p.exp() * (p - q)).sum(-1).mean())
    assert not candidate.faults, f"its report finds that {candidate.faults[0]}"
    assert candidate.weights and candidate.layers[0].kl > 0, "its report blames nothing"
    # A family is measured on the kernels. Without one, only float32's own rounding is left.
    tolerance = 0.2 if candidate.backend == "native" else 0.01
    assert abs(candidate.kl_mean - kl) < tolerance * kl + 2e-7, f"its report has KL {candidate.kl_mean}, not {kl}"
    return abs(candidate.kl_mean / kl - 1)


@torch.no_grad()
def _error_of_a_wrong_tensor(twin, unquantized, windows):
    """That of the logits once a quantized matrix has its rows reversed: the last one that text goes through."""
    before, originals = logits_of(twin, windows), dict(unquantized.named_parameters())
    for name, parameter in reversed(list(twin.named_parameters())):
        if not torch.equal(parameter, originals[name]):
            parameter.copy_(parameter.flip(-2))
            after = logits_of(twin, windows)
            parameter.copy_(parameter.flip(-2))
            if not np.array_equal(after, before):
                return _error(after - before, before)
    raise AssertionError("text goes through no quantized matrix")


def outcome_of(kind, models, quant):
    started = time.process_time()
    with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
        os.environ["TRTKIT_HOME"] = f"{scratch}/home"
        source = (models or Path(scratch) / "models") / kind
        try:
            if not (source / "tokenizer.json").exists():
                save_tiny_model(kind, source)
        except Exception as error:
            return {"outcome": "not made", "why": _one_line(error)}
        try:
            result = {"outcome": "right", **check_type(source, Path(scratch), quant)}
        except TrtkitError as error:
            result = {"outcome": "refused", "why": _one_line(error)}
        except AssertionError as error:
            result = {"outcome": "wrong", "why": _one_line(error), "traceback": traceback.format_exc()}
        except Exception as error:
            result = {"outcome": "crashed", "why": _one_line(error), "traceback": traceback.format_exc()}
    return result | {"seconds": time.process_time() - started}


def _one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("types", nargs="*", help="to check now, whatever their last outcome")
    parser.add_argument("--again", action="store_true", help="also check those that were not right")
    parser.add_argument("--models", type=Path, help="where tiny models are kept from call to call")
    parser.add_argument("--quant", choices=FORMATS, help="by default they take turns, in the Hugging Face layout")
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    settled = {kind for kind, x in results.items() if x["outcome"] == "right" or not options.again}
    for kind in options.types or [kind for kind in decoder_types() if kind not in settled]:
        gc.collect()
        gc.freeze()  # every type imports more of transformers, and each later collection would walk it all
        results[kind] = found = outcome_of(kind, options.models, options.quant)
        (partial := options.results.with_suffix(".partial")).write_text(json.dumps(results, indent=1))
        partial.replace(options.results)
        words = (f"{name}={x:.2g}" if isinstance(x, float) else x for name, x in found.items() if name != "traceback")
        print(kind, *words, flush=True)
    gc.unfreeze()
    counts = Counter(x["outcome"] for x in results.values())
    listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"Of {len(results)} types in transformers {transformers.__version__}: {listed}.")
    return int(bool(counts["wrong"] or counts["crashed"]) or counts["right"] < 0.9 * len(results))


if __name__ == "__main__":
    raise SystemExit(main())
