"""How 4-bit codes and their group scales lie on the device, and how a tile of them is dequantized for tensor cores.

A row is cut into blocks of 32 inputs, each eight int16s: nibble k of the j-th holds input 8k + j. In an MMA operand
four threads take a row's inputs two at a time in turn, so each finds its share of a block in one 32-bit word. In the
GEMV a thread loads a whole block. INT4 codes are stored plus 8.

Group scales and zero points lie in panels of eight rows, [panels, groups, 8], so that both kernels load them whole.
Every group scale is read as less than 2, and the row's float32 scale has the rest. All is held in 16-bit elements:
before Hopper, a load of bytes makes Triton deal an operand out to the threads in another way.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.launch import INTERPRETER_SM
from trtkit.kernels.cuda.numerics import after_wgmma
from trtkit.kernels.groupwise import INT4_OFFSET, PANEL, layout_of
from trtkit.model.formats import WeightFormat

BLOCK = tl.constexpr(32)
PACK = tl.constexpr(4)  # codes in an int16
PANEL_ROWS = tl.constexpr(8)
OFFSET = tl.constexpr(INT4_OFFSET)


class Groups(NamedTuple):
    inputs: int  # of a row, without its padding
    size: int  # inputs to each of `scales`
    scales: torch.Tensor  # [..., rows, groups]: float16, or a block's two e4m3 in an int16, read as 1/256 of each
    zero_points: torch.Tensor | None  # float16, plus 8 as the codes are


def read_records(
    records: torch.Tensor, scales: torch.Tensor, weight_format: WeightFormat, inputs: int
) -> tuple[torch.Tensor, torch.Tensor, Groups]:
    """From an engine's bytes and row scales: the codes [..., rows, width], the row scales, and the groups."""
    layout = layout_of(weight_format)

    def by_row(field: str, dtype: torch.dtype) -> torch.Tensor:
        stored = records.narrow(-1, layout.offset(field), layout.record[field].itemsize).contiguous().view(dtype)
        panels = stored.view(*records.shape[:-2], -1, PANEL)
        return panels.mT.flatten(-3, -2)[..., : scales.shape[-1], :]

    size = layout.group_size
    if weight_format.group_scale_type == "e4m3":
        halves = by_row("scales", torch.int8)
        pairs = torch.nn.functional.pad(halves, (0, halves.shape[-1] % 2)).contiguous()
        group_scales, scales, size = pairs.view(torch.int16), scales * 256, 2 * size
    else:
        if weight_format.group_scale_type == "e8m0":
            floats = (by_row("scales", torch.uint8).int() << 23).view(torch.float32)
        else:
            floats = by_row("scales", torch.float16).float()
        # The power of two at or below each row's largest scale.
        powers = (floats.abs().amax(-1).view(torch.int32) & 0x7F800000).clamp(min=1 << 23).view(torch.float32)
        group_scales, scales = (floats / powers[..., None]).half(), scales * powers
    zero_points = None
    if weight_format.has_zero_points:
        zero_points = (by_row("zero_points", torch.int16) + INT4_OFFSET).half()
    groups = Groups(inputs, size, group_scales, zero_points)
    return _in_blocks(by_row("codes", torch.int32)), scales, groups


def _in_blocks(words: torch.Tensor) -> torch.Tensor:
    """An engine's word k of a block has pair t in its nibbles t. Here word t has it in its nibbles k."""
    old = torch.unflatten(torch.nn.functional.pad(words, (0, -words.shape[-1] % 4)), -1, (-1, 4))
    shifts, new = 4 * torch.arange(4, dtype=torch.int32, device=words.device), old.new_zeros(old.shape)
    for k in range(4):
        new |= (old[..., k, None] >> shifts & 0x000F000F) << 4 * k
    return new.flatten(-2).view(torch.int16)


def in_panels(by_row: torch.Tensor, gated: bool) -> torch.Tensor:
    """[..., rows, groups] as [..., panels, groups, 8]. An up projection begins a new panel after its gate's."""
    halves = torch.unflatten(by_row, -2, (2 if gated else 1, -1))
    halves = torch.nn.functional.pad(halves, (0, 0, 0, -halves.shape[-2] % PANEL_ROWS.value))
    return torch.unflatten(halves.flatten(-3, -2), -2, (-1, PANEL_ROWS.value)).mT.contiguous()


@triton.jit
def matrix_panel(
    first: tl.tensor, index: tl.tensor, expert: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """The panel of the `index`-th eight of `matrix_rows`, whose runs must be of eight too."""
    HALVES: tl.constexpr = 2 if GATED else 1
    PANELS: tl.constexpr = (OUTPUTS + PANEL_ROWS - 1) // PANEL_ROWS
    within_half = tl.minimum(first // PANEL_ROWS + index // HALVES, PANELS - 1)
    return ((expert * HALVES + index % HALVES) * PANELS + within_half).to(tl.int64)


@triton.jit
def scale_values(stored: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """In float32, the group scales for a block's first or second half."""
    if stored.dtype == tl.int16:  # e4m3's bits move into float16's fields
        stored = ((stored << 8 * (1 - HALF) >> 1) & -0x4080).to(tl.float16, bitcast=True)
    return stored.to(tl.float32)


def _int4_assembly(kind: str, magic: int, one: int) -> str:
    """A code in the last bits of a power of two, `magic`, adds to it. $6 takes that off again, with the zero point."""
    steps = [
        f"""shr.b32 pair, $4, {4 * k};
        lop3.b32 pair, pair, 0x000f000f, {magic * 0x10001:#x}, 0xea;
        fma.rn.{kind}x2 pair, pair, one, $6;
        fma.rn.{kind}x2 ${k}, pair, $5, zero;"""
        for k in range(4)
    ]
    return f"{{ .reg .b32 pair, one, zero; mov.b32 one, {one * 0x10001:#x}; mov.b32 zero, 0; {' '.join(steps)} }}"


def _fp4_assembly(kind: str, lowest_bit: int) -> str:
    """A code's bits move into the wider type's fields. The scales $5 and $6 make up the difference in exponent bias."""
    steps = [
        f"""shl.b32 sign, $4, {12 - 4 * k};
        and.b32 sign, sign, 0x80008000;
        {"shl" if lowest_bit > 4 * k else "shr"}.b32 pair, $4, {abs(lowest_bit - 4 * k)};
        lop3.b32 pair, pair, {0x70007 << lowest_bit:#x}, sign, 0xea;
        fma.rn.{kind}x2 ${k}, pair, ${5 + k // 2}, zero;"""
        for k in range(4)
    ]
    return f"{{ .reg .b32 pair, sign, zero; mov.b32 zero, 0; {' '.join(steps)} }}"


# Each turns the two int16s in $4 into four pairs of scaled 16-bit floats. `lop3` with 0xea is `a & b | c`.
_INT4_TO_FLOAT16 = tl.constexpr(_int4_assembly("f16", magic=0x6400, one=0x3C00))  # 1024
_INT4_TO_BFLOAT16 = tl.constexpr(_int4_assembly("bf16", magic=0x4300, one=0x3F80))  # 128
_FP4_TO_FLOAT16 = tl.constexpr(_fp4_assembly("f16", lowest_bit=9))
_FP4_TO_BFLOAT16 = tl.constexpr(_fp4_assembly("bf16", lowest_bit=6))


@triton.jit
def dequantized_tile(
    values: tl.tensor,
    group_scales: tl.tensor,
    zero_points: tl.tensor,
    rows: tl.tensor,  # from `matrix_rows`
    panels: tl.tensor,  # of those rows
    start: tl.tensor,  # the first input, a multiple of `STEP`
    ELEMENT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,  # the tile lies within the matrix
    DTYPE: tl.constexpr,
    SM: tl.constexpr,
    FOR_MMA: tl.constexpr = False,
) -> tl.tensor:
    """[rows, STEP] weights in the inputs' order, with their group scales. The caller applies the rows' scales."""
    ROWS: tl.constexpr = rows.shape[0]
    columns = tl.multiple_of(start // PACK, STEP // PACK) + tl.arange(0, STEP // PACK)[None, :]
    codes = tl.load(values + rows.to(tl.int64)[:, None] * WIDTH + columns, (columns < WIDTH) | EVEN, other=0)
    codes = codes.reshape(ROWS, STEP // BLOCK, BLOCK // PACK)

    stored = _load_groups(group_scales, panels, start, GROUP, GROUPS, STEP, EVEN)
    scales, late_scales = scale_values(stored, 0), scale_values(stored, 1)
    zeros = tl.full(scales.shape, OFFSET, tl.float32)
    if zero_points is not None:
        zeros = _load_groups(zero_points, panels, start, GROUP, GROUPS, STEP, EVEN).to(tl.float32)

    if FOR_MMA:
        codes = after_wgmma(codes, SM)
    if SM == INTERPRETER_SM or tl.float32 == DTYPE:  # the interpreter runs no assembly
        first = _code_values(codes, zeros, ELEMENT) * scales
        second = _code_values(codes >> 4, zeros, ELEMENT) * scales
        third = _code_values(codes >> 8, zeros, ELEMENT) * late_scales
        fourth = _code_values(codes >> 12, zeros, ELEMENT) * late_scales
    else:
        first, second, third, fourth = _by_assembly(codes, scales, late_scales, zeros, ELEMENT, DTYPE)
    joined = tl.join(tl.join(first, third), tl.join(second, fourth))
    return joined.permute(0, 1, 3, 4, 2).reshape(ROWS, STEP).to(DTYPE)


@triton.jit
def _load_groups(
    stored: tl.tensor,
    panels: tl.tensor,
    start: tl.tensor,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    STEP: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """[rows, blocks, 1]: what each block's group has.

    Triton loads ahead of the loop's turn only what gives each thread four bytes, and a row has two threads. So a small
    load is repeated, and its copies are dropped.
    """
    COUNT: tl.constexpr = (STEP + GROUP - 1) // GROUP
    ROWS: tl.constexpr = panels.shape[0] * PANEL_ROWS
    COPIES: tl.constexpr = (4 + COUNT - 1) // COUNT
    index = tl.arange(0, COUNT * COPIES * PANEL_ROWS)[None, :]
    groups = start // GROUP + index // (COPIES * PANEL_ROWS)
    pointers = stored + (panels[:, None] * GROUPS + groups) * PANEL_ROWS + index % PANEL_ROWS
    found = tl.load(pointers, (groups < GROUPS) | EVEN, other=0).reshape(panels.shape[0], COUNT, COPIES, PANEL_ROWS)
    found = _first_copy(found.permute(0, 3, 1, 2).reshape(ROWS, COUNT, COPIES))
    if COUNT < STEP // BLOCK:
        found = found.broadcast_to(ROWS, COUNT, STEP // BLOCK // COUNT).reshape(ROWS, STEP // BLOCK, 1)
    return found


@triton.jit
def _first_copy(copies: tl.tensor) -> tl.tensor:
    """`copies[:, :, :1]`, which Triton cannot write."""
    if copies.shape[2] > 1:
        half, _ = copies.reshape(copies.shape[0], copies.shape[1], copies.shape[2] // 2, 2).split()
        first = _first_copy(half)
    else:
        first = copies
    return first


@triton.jit
def _code_values(codes: tl.tensor, zeros: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Of the lowest nibbles, in float32."""
    tl.static_assert(ELEMENT == "int4" or ELEMENT == "e2m1")
    if ELEMENT == "int4":
        floats = (codes & 15).to(tl.float32) - zeros
    else:
        floats = (((codes << 12) >> 3) & -0x7200).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14
    return floats


@triton.jit
def _by_assembly(
    codes: tl.tensor,
    scales: tl.tensor,
    late_scales: tl.tensor,
    zeros: tl.tensor,
    ELEMENT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The scaled values of each of the four nibbles."""
    IS_HALF: tl.constexpr = tl.float16 == DTYPE
    if ELEMENT == "int4":
        source: tl.constexpr = _INT4_TO_FLOAT16 if IS_HALF else _INT4_TO_BFLOAT16
        first, second = scales, -(zeros + (1024 if IS_HALF else 128))
    else:
        source: tl.constexpr = _FP4_TO_FLOAT16 if IS_HALF else _FP4_TO_BFLOAT16  # type: ignore[no-redef]
        BIAS: tl.constexpr = 2.0**14 if IS_HALF else 2.0**126
        first, second = scales * BIAS, late_scales * BIAS
    first, second = first.to(DTYPE), second.to(DTYPE)
    return tl.inline_asm_elementwise(
        source, "=r,=r,=r,=r,r,r,r", [codes, first, second], (first.dtype,) * 4, is_pure=True, pack=2
    )
