"""Writes an engine's folder: with a plan, or with the graph itself."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from trtkit.build.tensorrt import log
from trtkit.build.tensorrt.plan import write_plan
from trtkit.build.tensorrt.probe import largest_activation
from trtkit.build.tensorrt.target import Target
from trtkit.kernels.onnx.ops import write_graph
from trtkit.kernels.onnx.passes import DATA_FILE, GRAPH_FILE, PLAN_FILE, max_blocks, profiles
from trtkit.kernels.onnx.weights import FP16_MAX
from trtkit.model.limits import Limits
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.engine_folder import engine_details
from trtkit.storage.manifest import write_manifest
from trtkit.storage.output import staged_folder
from trtkit.storage.text_files import copy_text_files


@dataclass(frozen=True)
class Written:
    fusions: dict[str, str | None]  # with the reason for each that is off
    notes: list[str]


def write_engine(checkpoint: Checkpoint, output: Path, limits: Limits, source: Path, target: Target | None) -> Written:
    """Without `target` the graph is kept, and no plan built. `source` is the folder that the user gave."""
    spec, largest, blocks = checkpoint.spec, profiles(checkpoint.spec, limits), max_blocks(checkpoint.spec, limits)
    with staged_folder(output, source=source, size=_graph_bytes(checkpoint) * (2 if target else 1)) as folder:
        copy_text_files(checkpoint.folder, folder)
        model = write_graph(checkpoint, folder, limits.max_seq_len)
        peak, place = largest_activation(model, folder, spec, folder / "tokenizer.json", limits.max_seq_len)
        fusions = {}
        if target:
            listing = write_plan(folder / GRAPH_FILE, folder / PLAN_FILE, target, spec, largest, blocks)
            for name in (GRAPH_FILE, DATA_FILE):
                (folder / name).unlink()
            fusions = log.fusions(listing, (node.name for node in model.graph.node))
        fused = [name for name, why in fusions.items() if not why]
        details = engine_details("tensorrt" if target else "onnx", limits, fused) | {
            "fusions_off": {name: why for name, why in fusions.items() if why},
            "layout": asdict(replace(checkpoint.layout, tp=1, pp=1, ep=1)),
            "target": asdict(target) if target else {},
            "profiles": largest,
            "max_blocks": blocks,
            "largest_activation": peak,
        }
        write_manifest(folder, replace(checkpoint.manifest, kind="engine", details=details))
    close_call = (
        f"On a short prompt, a value in {place} reaches {peak:,.0f}, and FP16 ends at {FP16_MAX:,.0f}. "
        "A step that overflows fails with an error."
    )
    return Written(fusions, [close_call] * (peak > FP16_MAX / 2))


def _graph_bytes(checkpoint: Checkpoint) -> int:
    recipe = checkpoint.manifest.recipe
    sizes = {name: math.prod(info.shape) * (2 - recipe.covers(info)) for name, info in checkpoint.inventory.items()}
    return sum(sizes.values()) - sizes["head"] * recipe.keeps_tied_head(checkpoint.spec)
