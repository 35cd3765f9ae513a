"""Arithmetic that several kernels share."""

import triton
import triton.language as tl

from trtkit.kernels.cuda.launch import INTERPRETER_SM

# Each turns the four codes in $2 into two pairs of 16-bit floats, exactly. The conversion instructions
# are too slow to keep up with memory, and SM 80 has none for FP8.
_INT8_TO_FLOAT16 = tl.constexpr("""{
    .reg .b32 biased, low, high, offset;
    xor.b32 biased, $2, 0x80808080;
    prmt.b32 low, biased, 0x64, 0x4140;  // 1024 + 128 + code
    prmt.b32 high, biased, 0x64, 0x4342;
    mov.b32 offset, 0x64806480;
    sub.f16x2 $0, low, offset;
    sub.f16x2 $1, high, offset;
}""")
_INT8_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b32 pair, rest, sign, minus_one;
    mov.b32 minus_one, 0xbf80bf80;
    prmt.b32 pair, $2, 0x43, 0x4140;
    and.b32 rest, pair, 0xff7fff7f;  // 128 + the low seven bits
    and.b32 sign, pair, 0xff80ff80;  // 128, or 256 for a negative code
    fma.rn.bf16x2 $0, sign, minus_one, rest;
    prmt.b32 pair, $2, 0x43, 0x4342;
    and.b32 rest, pair, 0xff7fff7f;
    and.b32 sign, pair, 0xff80ff80;
    fma.rn.bf16x2 $1, sign, minus_one, rest;
}""")
# The bits move into the wider type's fields, and a power of two makes up the difference in exponent bias.
_FLOAT8_TO_16_BITS = """{{
    .reg .b32 low, high, bias, zero;
    mov.b32 bias, {bias};
    mov.b32 zero, 0;
    prmt.b32 low, $2, 0, 0x9180;
    prmt.b32 high, $2, 0, 0xb3a2;
    shl.b32 low, low, {shift};
    shl.b32 high, high, {shift};
    and.b32 low, low, {mask};
    and.b32 high, high, {mask};
    fma.rn.{type}x2 $0, low, bias, zero;
    fma.rn.{type}x2 $1, high, bias, zero;
}}"""
_FLOAT8_TO_FLOAT16 = tl.constexpr(_FLOAT8_TO_16_BITS.format(type="f16", shift=7, mask="0xbf80bf80", bias="0x5c005c00"))
_FLOAT8_TO_BFLOAT16 = tl.constexpr(
    _FLOAT8_TO_16_BITS.format(type="bf16", shift=4, mask="0x87f087f0", bias="0x7b807b80")
)


@triton.jit
def dequantize(values: tl.tensor, ELEMENT: tl.constexpr, DTYPE: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """Stored elements as the floats that they stand for, in `DTYPE`. The caller applies their scale."""
    tl.static_assert(ELEMENT == "float" or ELEMENT == "int8" or ELEMENT == "e4m3")
    if ELEMENT == "float":
        floats = values
    elif SM == INTERPRETER_SM:  # it runs no assembly
        if ELEMENT == "int8":
            floats = values
        else:
            floats = ((values.to(tl.int8).to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True) * 256
    elif tl.bfloat16 == DTYPE:
        source: tl.constexpr = _INT8_TO_BFLOAT16 if ELEMENT == "int8" else _FLOAT8_TO_BFLOAT16
        floats = tl.inline_asm_elementwise(source, "=r,=r,r", [values], tl.bfloat16, is_pure=True, pack=4)
    else:
        half_source: tl.constexpr = _INT8_TO_FLOAT16 if ELEMENT == "int8" else _FLOAT8_TO_FLOAT16
        floats = tl.inline_asm_elementwise(half_source, "=r,=r,r", [values], tl.float16, is_pure=True, pack=4)
    return floats.to(DTYPE)


@triton.jit
def after_wgmma(codes: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """The same codes, once Hopper's tensor cores have finished with the weights before them.

    Before 3.9, Triton dequantizes the next weights into registers that a `wgmma` in flight still reads. This is the
    last moment to wait, so the loop's copies and barriers still overlap the multiplication.
    """
    if SM == 90:
        PACK: tl.constexpr = 32 // codes.dtype.primitive_bitwidth
        WAIT: tl.constexpr = "wgmma.wait_group.sync.aligned 0; mov.b32 $0, $1;"
        codes = tl.inline_asm_elementwise(WAIT, "=r,r", [codes], codes.dtype, is_pure=True, pack=PACK)
    return codes


@triton.jit
def nearest_float8(x: tl.tensor) -> tl.tensor:
    """The nearest e4m3 number, in float32."""
    x = tl.clamp(x, -448.0, 448.0)
    # The power of two at or below |x|, and no less than e4m3's smallest normal number.
    power = tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-6)
    # A float32 sum with this has room for only three bits of x after its leading one, so the addition rounds it.
    large = power * (1.5 * 2**20)
    return x + large - large


@triton.jit
def nearest_float4(x: tl.tensor) -> tl.tensor:
    """The nearest e2m1 number, found as `nearest_float8` does."""
    x = tl.clamp(x, -6.0, 6.0)
    large = tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 1.0) * (1.5 * 2**22)
    return x + large - large


@triton.jit
def quantize(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The nearest 8-bit codes, for values that are already divided by their scale."""
    tl.static_assert(ELEMENT == "int8" or ELEMENT == "e4m3")
    if ELEMENT == "int8":
        # A float32 sum with 1.5 * 2**23 has no room for a fraction, so the addition rounds.
        codes = (tl.clamp(x, -127.0, 127.0) + 1.5 * 2**23 - 1.5 * 2**23).to(tl.int8)
    else:
        # Dividing by 256 makes up the difference in exponent bias. Float16 then holds the code's own bits.
        bits = (nearest_float8(x) / 256).to(tl.float16).to(tl.int16, bitcast=True)
        codes = ((bits >> 8) & 0x80 | (bits >> 7) & 0x7F).to(tl.uint8)
    return codes


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    # Three instructions, where `exp` and a division would take a dozen.
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * sigmoid(2 * x) - 1


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.maximum(x, 0.0)
    return x


@triton.jit
def load_sum(pointers: tl.tensor, mask: tl.tensor, stride: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """In float32, the sum of the `PARTS` parts that split-K or experts left, `stride` apart."""
    total = tl.load(pointers, mask, other=0.0).to(tl.float32)
    for _ in tl.static_range(1, PARTS):
        pointers += stride
        total += tl.load(pointers, mask, other=0.0).to(tl.float32)
    return total
