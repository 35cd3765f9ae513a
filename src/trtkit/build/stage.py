"""Chooses a backend and limits, and hands the checkpoint to that backend."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from trtkit.build import native
from trtkit.errors import TrtkitError
from trtkit.model.checkpoint import Checkpoint
from trtkit.model.engine import check_limits
from trtkit.model.files import read_json
from trtkit.model.limits import Limits
from trtkit.model.manifest import read_manifest
from trtkit.model.output import check_output
from trtkit.model.source import CONFIG, Source, locate
from trtkit.model.spec import ModelSpec

DEFAULT_BATCH_SIZE = 256
DEFAULT_SEQ_LEN = 8192
DEFAULT_NUM_TOKENS = 8192


@dataclass(frozen=True)
class BuildResult:
    folder: Path
    backend: str
    reason: str  # why this backend
    limits: Limits
    fusions: list[str]


def build(
    model: str | Path,
    output: str | Path,
    *,
    backend: str = "auto",
    max_batch_size: int | None = None,
    max_seq_len: int | None = None,
    max_num_tokens: int | None = None,
    dry_run: bool = False,
) -> BuildResult:
    """Builds an engine from a checkpoint, or from a Hugging Face model as it is, without quantizing it."""
    reason = _reason_for_native(backend)
    source = locate(model, weights=False)
    spec, quantized = _describe(source)
    limits = _limits(spec, max_batch_size, max_seq_len, max_num_tokens)
    folder = Path(output).expanduser().resolve()
    check_output(folder, source=source.folder)
    result = BuildResult(folder, "native", reason, limits, native.fusions(spec, quantized))
    if not dry_run:
        with _checkpoint(model, source, folder) as checkpoint:
            native.write_engine(checkpoint, folder, limits, result.fusions, source.folder)
    return result


def _reason_for_native(backend: str) -> str:
    if backend in ("trtllm", "tensorrt"):
        raise TrtkitError(
            f"This release has no {backend} backend. Use --backend native, which runs on a CPU or one GPU."
        )
    if backend not in ("auto", "native"):
        raise TrtkitError(f"Unknown backend {backend!r}. Choose auto or native.")
    return "asked for by name" if backend == "native" else "the only backend of this release; runs on a CPU or one GPU"


def _describe(source: Source) -> tuple[ModelSpec, bool]:
    """The spec, and whether any weights are quantized."""
    if source.kind == "engine":
        raise TrtkitError(f"{source.name} is an engine already. Give the checkpoint or model that it was built from.")
    if source.kind == "checkpoint":
        manifest = read_manifest(source.folder)
        return manifest.spec, manifest.recipe.quant != "none"
    from trtkit.model.families import describe

    return describe(read_json(source.folder / CONFIG), source.name).spec, False


def _limits(spec: ModelSpec, batch_size: int | None, seq_len: int | None, num_tokens: int | None) -> Limits:
    if seq_len is None:
        # Past its original length LongRoPE changes its factors, and with them every short reply.
        trained = spec.rope.original_length if spec.rope and spec.rope.scaling == "longrope" else spec.max_positions
        seq_len = min(trained, spec.max_positions, DEFAULT_SEQ_LEN)
    # A default gives way to the limit that was asked for.
    if batch_size is None:
        batch_size = min(DEFAULT_BATCH_SIZE, max(1, num_tokens or DEFAULT_NUM_TOKENS))
    limits = Limits(batch_size, seq_len, max(DEFAULT_NUM_TOKENS, batch_size) if num_tokens is None else num_tokens)
    check_limits(spec, limits)
    return limits


@contextmanager
def _checkpoint(model: str | Path, source: Source, output: Path) -> Iterator[Checkpoint]:
    if source.kind == "checkpoint":
        yield Checkpoint(source.folder)
        return
    from trtkit.convert import convert

    # Beside the output, because the system's temporary folder is often small or in memory.
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=f"{output.name}.partial-", dir=output.parent)
    except OSError as error:
        raise TrtkitError(f"Could not write {output}: {error}") from error
    with scratch:
        yield Checkpoint(convert(model, Path(scratch.name) / "checkpoint"))
