"""Compares TensorRT-LLM's logits with transformers', once for each export, release, GPU, split and KV format.

Its PyTorch backend loads tensors by name and reads only the config keys that it knows, so a model that it gets wrong
mostly still starts.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtkit import machine
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.formats import FP8_BLOCK_GEMM, FP8_CHANNEL_GEMM, FP8_GEMM, NVFP4_GEMM, gemms_in
from trtkit.build.trtllm.pytorch.support import pytorch_uses
from trtkit.build.trtllm.pytorch.tree import LONGEST_CHECKED_WINDOW, tree_window
from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.progress import progress
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.checksums import json_checksum
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.source import locate

if TYPE_CHECKING:
    from torch import Tensor

# From a prompt and a count, so many greedy tokens and the logits that each was chosen from.
Generate = Callable[[list[int], int], tuple[list[int], "Tensor"]]

_REPLY_TOKENS = 8
# Of the logits' error over their spread, in the median step. The reference rounds neither activations nor the cache.
# They leave room: simulated on SmolLM2-135M, rounding gives 0.01, 0.04 and 0.15.
_BOUND_IN_16_BITS, _BOUND_WITH_FP8, _BOUND_WITH_FP4 = 0.08, 0.2, 0.45
_TEXT = (
    "The harbour lies where the river meets the sea, and for three hundred years its ships carried timber, wool and "
    "salted fish to the cities of the south. When the railway came in 1874, most of that trade moved inland. Today the "
    "old warehouses hold a library, two schools and a market, and the people who live there say that"
)


class StartCheck:
    """`subject` has the split and the KV format that are about to run."""

    def __init__(self, stored: EngineFolder, subject: BuildInput, max_length: int) -> None:
        self._stored, self._subject = stored, subject
        window = tree_window(subject) if subject.tree else None
        self._past_window = 2 * window if window and window <= LONGEST_CHECKED_WINDOW else 0
        self._room = max_length - _REPLY_TOKENS

    @property
    def is_due(self) -> bool:
        """A family's class has been held against its settings, but no scale fits its keys to an FP8 cache."""
        is_needed = bool(self._subject.tree) or self._subject.recipe.kv_cache.quantized
        return is_needed and not self._record.exists()

    def run(self, generate: Generate) -> None:
        if self._room < 1:
            raise TrtkitError(f"The first start of this model needs a --max-seq-len above {_REPLY_TOKENS}.")
        prompt = self._prompt()
        reply, found = generate(prompt, _REPLY_TOKENS)
        expected = _reference_logits(self._stored.folder, prompt + reply[:-1], len(reply))
        error = logit_error(found[:, : self._stored.spec.vocab_size], expected)
        if not error <= self._bound():
            has_fp8_cache = self._subject.recipe.kv_cache.quantized
            raise TrtkitError(
                f"TensorRT-LLM computes {self._stored.manifest.source} wrongly: its logits are {error:.0%} from those "
                f"of transformers with the same weights, and rounding explains at most {self._bound():.0%}. "
                f"{'Leave out --kv-cache, or t' if has_fp8_cache else 'T'}ry --quant none, another release of "
                "TensorRT-LLM, or --backend transformers."
            )
        with suppress(OSError):  # without a record, the next start checks again
            self._record.parent.mkdir(parents=True, exist_ok=True)
            self._record.touch()

    @property
    def _record(self) -> Path:
        subject, files = self._subject, self._stored.manifest.files
        # A start with a short limit says nothing of what lies past it.
        reach = min(self._room, max(self._past_window, len(_TEXT)))
        key = [files, machine.trtllm_target(), repr(subject.layout), subject.recipe.kv_cache.dtype, reach]
        return home() / "checked" / json_checksum(key)[:32]

    def _prompt(self) -> list[int]:
        folder, shuffled = self._stored.folder, random.Random(0)
        if (folder / "tokenizer.json").exists():
            tokens = list(Tokenizer(folder).encode(_TEXT))
        else:
            tokens = shuffled.choices(range(self._stored.spec.vocab_size), k=64)
        # The first token may be one that the model depends on, so it stays first.
        filler = shuffled.choices(tokens[1:], k=max(self._past_window - len(tokens), 0))
        return [tokens[0], *filler, *tokens[1:]][: self._room]

    def _bound(self) -> float:
        gemms = gemms_in(pytorch_uses(self._subject))
        if NVFP4_GEMM in gemms:
            return _BOUND_WITH_FP4
        rounds = gemms & {FP8_GEMM, FP8_CHANNEL_GEMM, FP8_BLOCK_GEMM} or self._subject.recipe.kv_cache.quantized
        return _BOUND_WITH_FP8 if rounds else _BOUND_IN_16_BITS


def logit_error(found: Tensor, expected: Tensor) -> float:
    """The median, since rounding may change an expert at a near tie."""
    errors = (found.float().cpu() - expected).std(-1) / expected.std(-1)
    return float(errors.median())


def _reference_logits(folder: Path, tokens: list[int], last: int) -> Tensor:
    """Of the `last` positions, on the CPU, with one layer in memory at a time."""
    import torch

    from trtkit.convert.model import open_tree
    from trtkit.convert.module_tree.paged import PagedNetwork

    model = open_tree(locate(folder))
    assert model.tree
    outline, paged = model.tree.outline, PagedNetwork(model.tree_weights())
    with progress("Checking TensorRT-LLM against transformers, once", len(outline.layers)) as advance:

        def after_layer(*_: Any) -> None:
            paged.drop()
            advance(1)

        for layer in outline.layers:
            module = paged.network.get_submodule(layer)
            module.register_forward_pre_hook(lambda *_, layer=layer: paged.load(layer))
            module.register_forward_hook(after_layer)
        head = paged.network.get_submodule(outline.head.removesuffix(".weight"))
        head.register_forward_pre_hook(lambda _, inputs: (inputs[0][..., -last:, :],))
        with torch.no_grad():
            logits: Tensor = paged.network(input_ids=torch.tensor([tokens])).logits[0, -last:]
    return logits[:, : outline.vocab_size].float()
