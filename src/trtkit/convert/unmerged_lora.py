"""A PEFT adapter that stays apart from its base model, as updates of the decoder's matrices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import groupby

import numpy as np

from trtkit.convert.fallback import stored_family
from trtkit.convert.lora import Adapter, Update
from trtkit.convert.tensor_names import LEFTOVERS
from trtkit.errors import TrtkitError
from trtkit.model.families import is_multimodal
from trtkit.model.families.tensors import Span
from trtkit.model.formats import to_float32
from trtkit.model.lora import Factors, Lora, LowRankUpdate
from trtkit.model.weights import WeightInfo, inventory
from trtkit.storage.engine_folder import EngineFolder

_MERGE = "Merge it with `trtkit quantize MODEL --lora ADAPTER`."


class LoraReader:
    """For one engine. Every tensor of an adapter is applied, or has no part in the text model, or is refused."""

    def __init__(self, stored: EngineFolder) -> None:
        manifest = stored.manifest
        if manifest.recipe.rotated:
            raise TrtkitError(
                f"Tuning rotated the weights of {stored.folder}, so no adapter of its source fits them. Quantize it "
                "without --tune or with --layers ffn, or merge the adapter with `trtkit quantize MODEL --lora ADAPTER`."
            )
        description = stored_family(manifest)
        assert description  # no backend takes adapters without one
        self._base, (family, config, spec) = manifest.source, description
        self._spellings = {
            weight: family.spellings(spec, weight, 0) for weight in inventory(spec).values() if not weight.bias_of
        }
        self._ignored = [*LEFTOVERS, *family.ignored(spec, config)]
        # In a multimodal model, the modules beside these belong to other modalities.
        own = [span.module for spellings in self._spellings.values() for spans in spellings for span in spans]
        self._text_roots = {_root(name) for name in own} if is_multimodal(manifest.source_config) else None

    def read(self, name: str, adapter: Adapter) -> Lora:
        for key, tensor in adapter.replacements.items():
            if not self._is_ignored(key):
                raise _merged_only(adapter, f"replaces {tensor.name} whole")
        updates: dict[str, list[LowRankUpdate]] = {}
        unused = dict(adapter.updates)
        for weight, spellings in self._spellings.items():
            if spans := next((x for x in spellings if any(span.module in adapter.updates for span in x)), None):
                updates[weight.name] = list(_updates_of(weight, spans, adapter))
                for span in spans:
                    unused.pop(span.module, None)
        for module, update in unused.items():
            if not (updates and self._is_ignored(f"{module}.weight")):
                raise TrtkitError(
                    f"{update.left.name} of the adapter {adapter.name} matches no matrix of {self._base} that can be "
                    "adapted at run time. Give the base model that the adapter was trained on."
                )
        return Lora(name, updates)

    def _is_ignored(self, key: str) -> bool:
        is_other_modality = self._text_roots is not None and _root(key) not in self._text_roots
        return is_other_modality or any(fnmatchcase(key, pattern) for pattern in self._ignored)


def _updates_of(weight: WeightInfo, spans: Sequence[Span], adapter: Adapter) -> Iterator[LowRankUpdate]:
    """One for each run of the matrix's rows that come from one module, in whatever order they lie there."""
    start = 0
    for module, of_module in groupby(spans, lambda span: span.module):
        run = list(of_module)
        rows = range(start, start + sum(len(span.rows) for span in run))
        start = rows.stop
        if (update := adapter.updates.get(module)) is None:
            continue
        if len(weight.shape) != 2 or weight.role == "head" or not weight.is_multiplied:
            raise _merged_only(adapter, f"changes {module}")
        if update.magnitudes:
            raise _merged_only(adapter, f"has DoRA's {update.magnitudes.name}")
        update.check(run[0].shape)
        yield LowRankUpdate(rows, update.right.shape[0], update.scale, partial(_factors, update, run))


def _factors(update: Update, spans: Sequence[Span]) -> Factors:
    a, whole_b = to_float32(update.right.read()), to_float32(update.left.read())
    for factor, tensor in (a, update.right), (whole_b, update.left):
        if not np.isfinite(factor).all():
            raise TrtkitError(f"The adapter's {tensor.name} holds NaN or infinity. Use an earlier save of it.")
    return a, np.concatenate([whole_b[span.rows] for span in spans])


def _root(name: str) -> str:
    return name.partition(".")[0]


def _merged_only(adapter: Adapter, what: str) -> TrtkitError:
    return TrtkitError(f"The adapter {adapter.name} {what}, which cannot be done at run time. {_MERGE}")
