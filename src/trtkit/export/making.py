"""Takes any model to one backend's folder, quantizing it on the way. The exports and the cache both do that."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from trtkit.build.backend import Backend
from trtkit.build.builder import build_chosen
from trtkit.build.choice import BackendChoice, BackendChooser, Demands
from trtkit.build.recipes import chosen_recipe
from trtkit.progress import note
from trtkit.quantize import checkpoint_for
from trtkit.storage.source import Source, locate


def export_for(
    backend: Backend,
    model: str | Path | Source,
    output: str | Path,
    quant: str | None,
    layers: str | None,
    limits: Mapping[str, int | None],
    split: Mapping[str, int] | None = None,
) -> Path:
    source = locate(model, weights=False)
    demands = Demands(split=tuple((split or {}).items()))
    chooser = BackendChooser(source, chosen_recipe(source, quant, layers), demands, "export")
    quantize_and_build(model, chooser, BackendChoice(backend), output, limits)
    return Path(output).expanduser()


def quantize_and_build(
    model: str | Path | Source,
    chooser: BackendChooser,
    choice: BackendChoice,
    output: str | Path,
    limits: Mapping[str, int | None],
    *,
    logits: bool = False,
) -> None:
    """A hub model's weights are downloaded only after every check has passed."""
    make_checkpoint = partial(checkpoint_for, model, chooser.recipe_for(choice.backend), beside=output)
    for remark in build_chosen(chooser, choice, make_checkpoint, output, limits, logits=logits).notes:
        note(remark)
