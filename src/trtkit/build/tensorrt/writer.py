"""Writes an engine's folder: with a plan, or with the graph itself."""

from __future__ import annotations

from dataclasses import asdict, replace

from trtkit.build.job import BuildJob, BuildResult, fusions_off, fusions_on
from trtkit.build.tensorrt import log
from trtkit.build.tensorrt.plan import write_plan
from trtkit.build.tensorrt.probe import largest_activation
from trtkit.build.tensorrt.target import PlanTarget
from trtkit.kernels.onnx.formats import HalfConstant, nodes_for
from trtkit.kernels.onnx.ops import write_graph
from trtkit.kernels.onnx.passes import DATA_FILE, GRAPH_FILE, PLAN_FILE, max_blocks, profiles
from trtkit.kernels.onnx.weights import FP16_MAX
from trtkit.model.costs import model_bytes
from trtkit.storage.checkpoint import DecoderWeights
from trtkit.storage.engine_folder import engine_details
from trtkit.storage.manifest import DEQUANTIZED, HELD_DTYPE, HELD_FORMATS, write_manifest
from trtkit.storage.output import atomic_folder
from trtkit.storage.text_files import copy_text_files


def write_engine(job: BuildJob, checkpoint: DecoderWeights, target: PlanTarget | None) -> BuildResult:
    """Without `target` the graph is kept, and no plan built."""
    limits, output, source = job.limits, job.folder, job.source.folder
    spec, largest, blocks = checkpoint.spec, profiles(checkpoint.spec, limits), max_blocks(checkpoint.spec, limits)
    graph_bytes = model_bytes(spec, "float16", checkpoint.manifest.recipe)
    with atomic_folder(output, source=source, size=graph_bytes * (2 if target else 1)) as folder:
        copy_text_files(checkpoint.folder, folder)
        model = write_graph(checkpoint, folder, limits.max_seq_len)
        amax, place = largest_activation(model, folder, spec, folder / "tokenizer.json", limits.max_seq_len)
        fusions = {}
        if target:
            listing = write_plan(folder / GRAPH_FILE, folder / PLAN_FILE, target, spec, largest, blocks)
            for name in (GRAPH_FILE, DATA_FILE):
                (folder / name).unlink()
            fusions = log.fusions(listing, (node.name for node in model.graph.node))
        quantized = [own for own in checkpoint.formats.values() if own.quantized]
        held = [own.name for own in quantized if not isinstance(nodes_for(own), HalfConstant)]
        details = engine_details(job.backend.name, limits, fusions_on(fusions)) | {
            "fusions_off": fusions_off(fusions),
            "layout": asdict(replace(checkpoint.layout, tp=1, pp=1, ep=1)),
            "target": asdict(target) if target else {},
            "profiles": largest,
            "max_blocks": blocks,
            "largest_activation": amax,
            HELD_FORMATS: sorted(set(held)),
            DEQUANTIZED: len(quantized) - len(held),
            HELD_DTYPE: "float16",
        }
        write_manifest(folder, replace(checkpoint.manifest, kind="engine", details=details))
    close_call = (
        f"On a short prompt, a value in {place} reaches {amax:,.0f}, and FP16 ends at {FP16_MAX:,.0f}. "
        "A step that overflows fails with an error."
    )
    return job.result(fusions, [close_call] if amax > FP16_MAX / 2 else [])
