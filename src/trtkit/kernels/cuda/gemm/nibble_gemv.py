"""The GEMV's loop over 4-bit codes, which has only a few instructions for each if it is to keep up with memory.

So a code is never converted. Masked, its bits are already a tiny float32: the code times a power of two, which the
inputs make up for. GPUs multiply subnormal numbers exactly and at full speed.
"""

import triton
import triton.language as tl

from trtkit.kernels.cuda.gemm.nibbles import BLOCK, OFFSET, PANEL_ROWS, matrix_panel, scale_values
from trtkit.kernels.cuda.launch import prefetch_rows

# Inputs are multiplied by 2 to this power, which keeps both them and their products with codes far from float32's ends.
_LIFT = tl.constexpr(90)


@triton.jit
def nibble_sums(
    vector: tl.tensor,
    norm: tl.tensor,
    values: tl.tensor,
    group_scales: tl.tensor,
    zero_points: tl.tensor,
    rows: tl.tensor,  # from `matrix_rows`
    first: tl.tensor,  # their first output
    expert: tl.tensor,
    ELEMENT: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Each row's product with `vector * norm` before the row's scale, and each thread's sum of the vector's squares.

    A thread loads one block of every row at once, and applies a group's scale to its sum over that group.
    """
    tl.static_assert(ELEMENT == "int4" or ELEMENT == "e2m1")
    ROWS: tl.constexpr = rows.shape[0]
    THREADS: tl.constexpr = STEP // BLOCK
    BLOCK_GROUPS: tl.constexpr = 2 if group_scales.dtype.element_ty == tl.int16 else 1
    UNIT: tl.constexpr = 2.0 ** (_LIFT - (149 if ELEMENT == "int4" else 126))  # of the products
    EVEN: tl.constexpr = INPUTS % STEP == 0

    words = values.to(tl.pointer_type(tl.int32)) + rows.to(tl.int64)[:, None] * (WIDTH // 2)
    sums = tl.zeros((ROWS, THREADS), tl.float32)
    squares = tl.zeros((1, THREADS), tl.float32)
    for step in range(0, (INPUTS + STEP - 1) // STEP):
        columns = step * (4 * THREADS) + tl.arange(0, 4 * THREADS)[None, :]
        tile = tl.load(words + columns, (columns < WIDTH // 2) | EVEN, other=0, eviction_policy="evict_first")
        tile = tile.reshape(ROWS, THREADS, 4)
        starts = step * STEP + tl.arange(0, THREADS)[:, None] * BLOCK
        for group in tl.static_range(BLOCK_GROUPS):
            products = tl.zeros((ROWS, THREADS, 4), tl.float32)
            input_sums = tl.zeros((1, THREADS), tl.float32)
            for nibble in tl.static_range(group * 4 // BLOCK_GROUPS, (group + 1) * 4 // BLOCK_GROUPS):
                x = _load_eight(vector, starts + 8 * nibble, INPUTS, EVEN)
                if norm is not None:
                    squares += tl.sum(x * x, 2)
                    x *= _load_eight(norm, starts + 8 * nibble, INPUTS, EVEN)
                input_sums += tl.sum(x, 2)
                products = _add_products(products, tile, x, nibble, ELEMENT)

            group_sums, groups = tl.sum(products, 2), starts // GROUP
            if zero_points is not None:
                zeros = _load_panels(zero_points, groups, first, expert, 0, ROWS, OUTPUTS, GATED, GROUPS, EVEN)
                group_sums -= zeros.to(tl.float32) * (input_sums * UNIT)
            elif ELEMENT == "int4":
                group_sums -= input_sums * (OFFSET * UNIT)
            scales = _load_panels(group_scales, groups, first, expert, 0, ROWS, OUTPUTS, GATED, GROUPS, EVEN)
            sums += group_sums * scale_values(scales, group)
    return tl.sum(sums, 1) * (1 / UNIT), squares


@triton.jit
def prefetch_panels(
    group_scales: tl.tensor, first: tl.tensor, expert: tl.tensor,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, GROUPS: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    """The loop loads a group's scale only after its products, and would wait for memory a second time."""
    BYTES: tl.constexpr = 2 * GROUPS * PANEL_ROWS
    for index in tl.static_range(ROWS // PANEL_ROWS):
        panel = group_scales + matrix_panel(first, index, expert, OUTPUTS, GATED) * (GROUPS * PANEL_ROWS)
        prefetch_rows(panel, 1, BYTES, BYTES, SM)


@triton.jit
def _add_products(
    products: tl.tensor, words: tl.tensor, x: tl.tensor, NIBBLE: tl.constexpr, ELEMENT: tl.constexpr
) -> tl.tensor:
    """That nibble of the words' low halves meets the even ones of eight inputs, and of their high halves the odd."""
    if ELEMENT == "int4":
        # An integer's bits, read as a float32, are that integer times 2**-149.
        low, high = words & (15 << 4 * NIBBLE), (words >> 16) & (15 << 4 * NIBBLE)
        x *= 2.0 ** (_LIFT - 4 * NIBBLE)
    else:
        # A multiplication makes two copies of a code: one has its sign at bit 31, and the other its exponent at
        # float32's lowest. The mask keeps those, which are the code's value times 2**-126.
        PLACE: tl.constexpr = 4 * (NIBBLE % 2)
        COPIES: tl.constexpr = (1 << 12 - PLACE) + (1 << 6 - PLACE)
        pairs = (words >> 8 * (NIBBLE // 2)) & (0x000F000F << PLACE)
        low, high = pairs * (COPIES << 16) & -0x7E400000, pairs * COPIES & -0x7E400000
        x *= 2.0**_LIFT
    even, odd = x.reshape(1, x.shape[1], 4, 2).split()
    products += low.to(tl.float32, bitcast=True) * even
    return products + high.to(tl.float32, bitcast=True) * odd


@triton.jit
def _load_eight(vector: tl.tensor, starts: tl.tensor, INPUTS: tl.constexpr, EVEN: tl.constexpr) -> tl.tensor:
    """[1, threads, 8] in float32. A load of over 16 bytes for each thread would be dealt out to other threads."""
    if vector.dtype.element_ty == tl.float32:
        columns = starts + tl.arange(0, 4)[None, :]
        early = tl.load(vector + columns, (columns < INPUTS) | EVEN, other=0.0)
        late = tl.load(vector + columns + 4, (columns + 4 < INPUTS) | EVEN, other=0.0)
        x = tl.join(early, late).permute(0, 2, 1)
    else:
        columns = starts + tl.arange(0, 8)[None, :]
        x = tl.load(vector + columns, (columns < INPUTS) | EVEN, other=0.0).to(tl.float32)
    return x.reshape(1, starts.shape[0], 8)


@triton.jit
def _load_panels(
    stored: tl.tensor,
    groups: tl.tensor,  # [threads, 1]
    first: tl.tensor,
    expert: tl.tensor,
    INDEX: tl.constexpr,  # of the first panel among the tile's
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GROUPS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """[ROWS, threads]: what each thread's group has in each row, from a load for each panel."""
    if ROWS == PANEL_ROWS:
        panel = stored + matrix_panel(first, INDEX, expert, OUTPUTS, GATED) * (GROUPS * PANEL_ROWS)
        places = groups * PANEL_ROWS + tl.arange(0, PANEL_ROWS)[None, :]
        found = tl.load(panel + places, (groups < GROUPS) | EVEN, other=0).T
    else:
        LATER: tl.constexpr = INDEX + ROWS // 2 // PANEL_ROWS
        early = _load_panels(stored, groups, first, expert, INDEX, ROWS // 2, OUTPUTS, GATED, GROUPS, EVEN)
        late = _load_panels(stored, groups, first, expert, LATER, ROWS // 2, OUTPUTS, GATED, GROUPS, EVEN)
        found = tl.join(early, late).permute(2, 0, 1).reshape(ROWS, groups.shape[0])
    return found
