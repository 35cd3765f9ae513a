"""Microkernels called by themselves, in this processor's shape and in those of others."""

import ctypes
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from support.specs import coded
from trtkit.kernels.cpu.gemm import groupwise_decode, microkernel
from trtkit.kernels.cpu.gemm.layout import K_TILE, ROW_STRIDE
from trtkit.kernels.cpu.jit import emit, loader
from trtkit.kernels.cpu.jit.compiler import compile_routine
from trtkit.kernels.cpu.jit.routines import ByteMicrokernel, ByteQuantizer, GroupwiseMicrokernel, Microkernel
from trtkit.kernels.cpu.jit.target import HostCpu, host
from trtkit.kernels.groupwise import PANEL, layout_of, pack_groupwise
from trtkit.kernels.panels import pack
from trtkit.model.formats import FLOAT8, INT4, MXFP4, NVFP4

pytestmark = pytest.mark.skipif(not host().has("avx2"), reason="the instructions are AVX2's")

AVX2 = HostCpu("x86_64", "haswell", "+avx2")
ZEN2 = HostCpu("x86_64", "znver2", "+avx2")
AVX512 = HostCpu("x86_64", "znver5", "+avx2,+avx512bw")
GENERIC = HostCpu("x86_64", "generic", "")
# Each works on every 128 bits apart, so two of AVX2's are one of AVX-512's.
HALVES = {
    "llvm.x86.avx512.pmaddw.d.512": "llvm.x86.avx2.pmadd.wd",
    "llvm.x86.avx512.pmaddubs.w.512": "llvm.x86.avx2.pmadd.ub.sw",
    "llvm.x86.avx512.pshuf.b.512": "llvm.x86.avx2.pshuf.b",
}
MOST_ROWS = 17


def add_quad_products(builder, sums, unsigned, signed):
    """What `vpdpbusd` is defined to do."""
    shorts = ir.VectorType(emit.I16, 2 * sums.type.count)
    eight = emit.constant(shorts, 8)
    for shift in shorts(None), eight:  # the odd bytes, and then the even ones
        first, second = (builder.shl(builder.bitcast(operand, shorts), shift) for operand in (unsigned, signed))
        sums = builder.add(sums, emit.pair_products(builder, builder.lshr(first, eight), builder.ashr(second, eight)))
    return sums


def call_on_avx2(builder, name, result, *arguments, call=emit.call):
    if "vpdpbusd" in name and not host().has("avx512vnni"):
        return add_quad_products(builder, *arguments)
    if name not in HALVES:
        return call(builder, name, result, *arguments)
    count, kind = arguments[0].type.count // 2, ir.VectorType(result.element, result.count // 2)
    low, high = (
        call(builder, HALVES[name], kind, *(emit.shuffle(builder, x, range(first, first + count)) for x in arguments))
        for first in (0, count)
    )
    return emit.shuffle(builder, low, range(result.count), high)


@pytest.fixture
def shaped_for(monkeypatch):
    """Gives the address of a routine that has another processor's shape, and this one's instructions."""
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())

    def compiled(cpu, routine):
        for module in microkernel, groupwise_decode:
            monkeypatch.setattr(module, "host", lambda: cpu)
        monkeypatch.setattr(emit, "call", call_on_avx2)
        linker.add_object_file(llvm.ObjectFileRef.from_data(compile_routine(routine)))
        linker.finalize_object()
        return linker.get_function_address(routine.symbol)

    return compiled


def call(address, *arguments):
    words = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(address)(*words)


def multiply(address, inputs, weights, rows):
    """One more than the product, for the first `rows`."""
    sums, earlier = np.zeros((MOST_ROWS, PANEL), np.float32), np.ones((MOST_ROWS, PANEL), np.float32)
    streams = np.array([1, 0, weights.ctypes.data])
    call(address, sums, earlier, inputs, inputs[:, K_TILE:], weights, 0, streams, rows, K_TILE // 2)
    assert not sums[rows:].any()
    return sums[:rows]


def name_of(value):
    return getattr(value, "cpu", str(value))


@pytest.mark.parametrize(
    ("cpu", "weight_format", "takes_codes"),
    [
        (AVX512, INT4, True),
        (AVX512, replace(INT4, has_zero_points=True), True),
        (AVX512, replace(INT4, group_size=8), True),
        (AVX512, INT4, False),
        (AVX512, NVFP4, True),
        (GENERIC, NVFP4, False),
    ],
    ids=name_of,
)
def test_the_same_sums(cpu, weight_format, takes_codes, shaped_for):
    routine = GroupwiseMicrokernel(layout_of(weight_format), takes_codes)
    loader.load([routine])
    address, rng = shaped_for(cpu, routine), np.random.default_rng(0)
    weights = pack_groupwise(coded(rng.standard_normal((PANEL, K_TILE), np.float32), weight_format)).values
    inputs = rng.integers(-20_000, 20_000, (MOST_ROWS, ROW_STRIDE)).astype(np.int16 if takes_codes else np.float32)
    inputs[:, K_TILE:].view(np.float32)[:] = 0.3
    for rows in range(1, MOST_ROWS + 1):
        found = multiply(address, inputs, weights, rows)
        assert np.ptp(found[-1]) > 0
        np.testing.assert_array_equal(found, multiply(loader.address_of(routine), inputs, weights, rows))


@pytest.mark.parametrize(
    ("cpu", "dtype"), [(AVX512, "int8"), (AVX2, "int8"), (AVX2, FLOAT8.name), (ZEN2, FLOAT8.name)], ids=name_of
)
def test_every_8_bit_weight_is_multiplied_exactly(cpu, dtype, shaped_for):
    """FP8 in steps of 1/32, with halves rounded up. Zen 2 and Zen 5 use Winograd's inner product."""
    routine, rng = Microkernel(dtype, takes_codes=True, for_weights=True), np.random.default_rng(0)
    stored = rng.permuted(np.tile(np.arange(256, dtype=np.uint8), (PANEL, 1)), axis=1)
    weights = np.where(stored & 127 == 127, np.uint8(0), stored).view(dtype)  # FP8's NaN
    codes = np.floor(weights.astype(np.float64) / routine.unit + 0.5)
    inputs, third = np.zeros((MOST_ROWS, ROW_STRIDE), np.int16), K_TILE // 6 * 2
    inputs[:, :K_TILE] = values = rng.integers(-30, 30, (MOST_ROWS, K_TILE))
    inputs[:, K_TILE:].view(np.float32)[:, 0] = 1
    inputs[:, K_TILE:].view(np.int32)[:, 1] = (values[:, :third] * values[:, third : 2 * third]).sum(1)
    address = shaped_for(cpu, routine)
    for rows in range(1, MOST_ROWS + 1):
        np.testing.assert_array_equal(multiply(address, inputs, pack(weights), rows), values[:rows] @ codes.T + 1)


@pytest.mark.parametrize(
    ("cpu", "weight_format", "run_inputs", "method"),
    [
        (AVX2, replace(INT4, has_zero_points=True), 64, "halves"),
        (AVX2, MXFP4, 32, "halves"),
        (AVX2, NVFP4, 16, "halves"),
        (AVX2, INT4, 32, "vnni"),
        (AVX512, INT4, 64, "halves"),
        (AVX512, replace(INT4, has_zero_points=True), 32, "vnni"),
        (AVX512, NVFP4, 16, "vnni"),
        (AVX512, replace(INT4, has_zero_points=True), 32, "winograd"),
        (AVX512, MXFP4, 32, "winograd"),
        (AVX512, NVFP4, 16, "winograd"),
    ],
    ids=name_of,
)
def test_inputs_that_bytes_can_hold_are_multiplied_exactly(cpu, weight_format, run_inputs, method, shaped_for):
    has_vnni, winograd = method != "halves", method == "winograd"
    routine = ByteMicrokernel(layout_of(weight_format), run_inputs=run_inputs, has_vnni=has_vnni, winograd=winograd)
    rng, top = np.random.default_rng(0), routine.max_code
    weight = coded(rng.standard_normal((PANEL, K_TILE), np.float32), weight_format)
    weight.values[:2] = np.array([-8, 7] if weight_format.is_integer else [-6, 6])[:, None]
    # By run, and even or odd place. The first rows and channels make the largest sums, and the third row is zeros.
    codes = rng.integers(-top, top + 1, (MOST_ROWS, K_TILE // run_inputs, run_inputs // 2, 2))
    codes[:, :, 1], codes[:3] = top, np.array([top, -top, 0])[:, None, None, None]
    steps = 2.0 ** rng.integers(-4, 4, (*codes.shape[:2], 1, 1 if has_vnni else 2))
    values = (codes * steps).reshape(MOST_ROWS, K_TILE).astype(np.float32)

    inputs, quantizer = np.zeros((MOST_ROWS, ROW_STRIDE), np.int16), shaped_for(cpu, ByteQuantizer(routine))
    for row, source in zip(inputs, values, strict=True):
        call(quantizer, row, source, K_TILE)
    address, packed = shaped_for(cpu, routine), pack_groupwise(weight)
    scales, floats = packed.scales * routine.unit, weight.dequantized().astype(np.float64)
    whole = multiply(address, inputs, packed.values, MOST_ROWS)
    assert (np.abs((whole - 1) * scales - values @ floats.T) <= 1e-6 * (np.abs(values) @ np.abs(floats).T)).all()
    for rows in range(1, MOST_ROWS):
        np.testing.assert_array_equal(multiply(address, inputs, packed.values, rows), whole[:rows])

    values[5, 70] = np.nan
    call(quantizer, inputs[5], values[5], K_TILE)
    assert np.isnan(multiply(address, inputs, packed.values, 7)).all(1).tolist() == [row == 5 for row in range(7)]
