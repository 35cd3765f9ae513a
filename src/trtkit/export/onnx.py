"""The graph that TensorRT is given, as a folder that trtkit also runs, through onnxruntime."""

from __future__ import annotations

from pathlib import Path

from trtkit.build.build_input import BuildInput
from trtkit.build.tensorrt.target import onnx_obstacle
from trtkit.errors import TrtkitError
from trtkit.kernels.onnx.support import check_graph_support
from trtkit.progress import note
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.engine_folder import choose_limits
from trtkit.storage.output import check_output, scratch_beside
from trtkit.storage.source import chosen_recipe, locate


def export_onnx(
    model: str | Path,
    output: str | Path,
    *,
    quant: str | None = None,
    layers: str | None = None,
    max_batch_size: int | None = None,
    max_seq_len: int | None = None,
    max_num_tokens: int | None = None,
) -> Path:
    """Writes the graph of a checkpoint, or of a Hugging Face model once it is quantized, and returns the folder."""
    source = locate(model, weights=False)
    stored, recipe = BuildInput.of(source), chosen_recipe(source, quant, layers)
    check_graph_support(stored.spec, recipe)
    limits = choose_limits(stored.spec, max_batch_size, max_seq_len, max_num_tokens)
    folder = Path(output).expanduser()
    check_output(folder, source=source.folder)
    if obstacle := onnx_obstacle():
        raise TrtkitError(f"Cannot write the graph: {obstacle}.")

    from trtkit.build.tensorrt.writer import write_engine

    with scratch_beside(folder) as scratch:
        checkpoint = source.folder
        if recipe != stored.recipe:
            from trtkit.quantize import quantize

            checkpoint = quantize(model, scratch / "checkpoint", quant=recipe.quant, layers=recipe.layers)
        elif source.kind == "huggingface":
            from trtkit.convert import convert

            checkpoint = convert(model, scratch / "checkpoint")
        for remark in write_engine(Checkpoint(checkpoint), folder, limits, source.folder, None).notes:
            note(remark)
    return folder
