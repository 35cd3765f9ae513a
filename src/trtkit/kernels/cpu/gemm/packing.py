"""What comes before a GEMM: its rows are sorted by the matrix that they meet, and packed as `layout` describes."""

from __future__ import annotations

from trtkit.kernels.cpu.gemm.layout import (
    FEW_ROWS,
    GROUP_ROWS,
    K_TILE,
    ROW_STRIDE,
    PackedInputs,
    QuantParams,
    RowGroups,
)
from trtkit.kernels.cpu.gemm.quantize import quantize
from trtkit.kernels.cpu.jit.language import (
    Address,
    Codes,
    Floats,
    Ints,
    Longs,
    as_floats,
    as_ints,
    copy,
    dot_codes,
    invoke,
    kernel,
)

TILE_ROWS = 8  # the most that the microkernel holds in registers


@kernel
def group_rows(
    _: int, thread: int, groups: RowGroups, choices: Ints, matrices: int, places: Ints, tokens: Longs, splits: int
) -> None:
    """A counting sort of the tokens' rows by their matrix: their `choices` if given, or else each matrix in turn."""
    count = tokens[0] * groups.rows_per_token

    # Count each matrix's rows.
    for matrix in range(matrices):
        places[matrix] = 0
    for row in range(count):
        places[choices[row] if choices else row % matrices] += 1

    # Turn the counts into first places, and cut each matrix's rows into groups.
    group = start = 0
    for matrix in range(matrices):
        end = start + places[matrix]
        places[matrix] = start
        while start < end:
            # Even groups, in whole register tiles: a last group of a few rows would wait for its weights.
            groups_left = (end - start + GROUP_ROWS - 1) // GROUP_ROWS
            even_rows = (end - start + groups_left - 1) // groups_left
            stop = min(end, start + (even_rows + (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS)
            groups.starts[group], groups.matrices[group] = start, matrix
            for place in range(start, stop):
                groups.owners[place] = group
            group, start = group + 1, stop

    # Give each row its place.
    for row in range(count):
        matrix = choices[row] if choices else row % matrices
        groups.order[places[matrix]], groups.places[row] = row, places[matrix]
        places[matrix] += 1
    splits = splits if count > group * FEW_ROWS else 1
    groups.starts[group], groups.row_count[0] = count, count
    groups.splits[0], groups.split_count[0] = splits, group * splits


@kernel
def pack_row(row: Codes, source: Floats, count: int, quant: QuantParams) -> None:
    """Writes up to K_TILE inputs and their scale as a packed row, without Winograd's correction."""
    as_floats(row + K_TILE)[0] = quantize(row, source, count, quant)


@kernel
def _write_winograd_correction(row: Codes, count: int) -> None:
    """Winograd's correction term for this row: the dot product of its first third with its second."""
    third = (count + 1) // 6 * 2
    as_ints(row + K_TILE)[1] = dot_codes(row, row + third, third)


@kernel
def pack_input(
    index: int,
    thread: int,
    packed: PackedInputs,
    quant: QuantParams,
    byte_quantizer: Address,
    groups: RowGroups,
    source: Floats,
    stride: int,
    picks: Ints,
    copies: int,
) -> None:
    """Packs the source's row `picks[index]` if given, or else its row `index`, as `copies` consecutive rows.

    A token has a copy for each of its experts, and is quantized only once.
    """
    source = source + (picks[index] if picks else index) * stride
    for start in range(0, packed.width, K_TILE):
        target, count = _packed_row(packed, groups, index * copies, start // K_TILE), min(K_TILE, packed.width - start)
        if byte_quantizer:
            invoke(byte_quantizer, (target, source + start, count))
        else:
            pack_row(target, source + start, count, quant)
            _write_winograd_correction(target, count)
        for row in range(index * copies + 1, (index + 1) * copies):
            copy(_packed_row(packed, groups, row, start // K_TILE), target, ROW_STRIDE)


@kernel
def _packed_row(packed: PackedInputs, groups: RowGroups, row: int, k_tile: int) -> Codes:
    place = groups.places[row]
    group = groups.owners[place]
    first = groups.starts[group]
    k_tiles, rows = (packed.width + K_TILE - 1) // K_TILE, groups.starts[group + 1] - first
    return packed.rows + (first * k_tiles + k_tile * rows + place - first) * ROW_STRIDE
