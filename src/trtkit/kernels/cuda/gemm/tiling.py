"""How the GEMM kernel cuts a multiplication into programs. The sizes were chosen on an H100."""

from dataclasses import dataclass

from trtkit.kernels.cuda.gemm.matrix import SHUFFLE_GROUP, Matrix
from trtkit.kernels.cuda.launch import card, ceil_div, padded

_FEW_TOKENS = 64  # up to here a GEMM waits on memory
_MOST_STAGES = 4


@dataclass(frozen=True)
class GemmTiling:
    tokens: int
    rows: int
    inputs: int
    warps: int
    stages: int  # of Triton's software pipeline
    splits: int = 1  # split-K: programs that divide the inputs among them, each leaving a part of the sum
    prefetch: int = 0  # bytes of each row to ask for while the kernel before still runs


def choose_tiling(tokens: int, matrix: Matrix, input_bytes: int) -> GemmTiling:
    """Few tokens want small programs that read long runs of a row. Many want large tiles, which dequantize less."""
    tile_tokens = min(padded(tokens, 16), 512 // input_bytes, 256 if card().has_large_shared_memory else 128)
    few, is_experts = tile_tokens <= _FEW_TOKENS, matrix.values.ndim == 3
    # Two small programs should fill a multiprocessor's shared memory. A kernel starts while the one before still holds
    # part of the card, so if more fitted, they would crowd onto the multiprocessors that are free first.
    rows, warps, sharing = (64, 4, 2) if few else (128, 8, 1)
    room = card().shared_bytes // sharing

    def stage_bytes(inputs: int) -> int:
        return rows * matrix.row_bytes(inputs) + inputs * tile_tokens * input_bytes

    # Experts have programs for many waves, where nothing crowds, and more of them at once hide each one's start.
    inputs = (128 if is_experts else 256) * 64 // matrix.row_bytes(64) if few else 128
    while inputs > SHUFFLE_GROUP.value and (3 if few else _MOST_STAGES) * stage_bytes(inputs) > room:
        inputs //= 2
    inputs = max(inputs, SHUFFLE_GROUP.value)
    stages = max(2, min(3 if few and is_experts else _MOST_STAGES, room // stage_bytes(inputs)))

    # An activation needs the whole sum. Long prompts are not split either, so that all lengths use one kernel.
    splits = 1
    if not matrix.activation and tokens <= 1024:
        tiles = ceil_div(matrix.rows, rows) * ceil_div(tokens, tile_tokens)
        splits = max(1, min(8, card().processors * sharing // tiles, matrix.inputs // 512))
    return GemmTiling(tile_tokens, rows, inputs, warps, stages, splits, prefetch=512 if few else 0)
