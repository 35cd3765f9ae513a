"""Groupwise microkernels that are shaped for other processors' registers give this one's bits."""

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
from trtkit.kernels.cpu.jit.routines import GroupwiseMicrokernel
from trtkit.kernels.cpu.jit.target import HostCpu, host
from trtkit.kernels.groupwise import PANEL, layout_of, pack_groupwise
from trtkit.model.formats import INT4, NVFP4

pytestmark = pytest.mark.skipif(not host().has("avx2"), reason="the instructions are AVX2's")

AVX512 = HostCpu("x86_64", "znver5", "+avx2,+avx512bw")
GENERIC = HostCpu("x86_64", "generic", "")
# Each works on every 128 bits apart, so two of AVX2's are one of AVX-512's.
HALVES = {
    "llvm.x86.avx512.pmaddw.d.512": "llvm.x86.avx2.pmadd.wd",
    "llvm.x86.avx512.pshuf.b.512": "llvm.x86.avx2.pshuf.b",
}
MOST_ROWS = 17


def call_in_halves(builder, name, result, *arguments, call=emit.call):
    if name not in HALVES:
        return call(builder, name, result, *arguments)
    count, kind = arguments[0].type.count // 2, ir.VectorType(result.element, result.count // 2)
    low, high = (
        call(builder, HALVES[name], kind, *(emit.shuffle(builder, x, range(first, first + count)) for x in arguments))
        for first in (0, count)
    )
    return emit.shuffle(builder, low, range(result.count), high)


def multiply(address, inputs, weights, rows):
    sums, earlier = np.zeros((MOST_ROWS, PANEL), np.float32), np.ones((MOST_ROWS, PANEL), np.float32)
    pointers = [array.ctypes.data for array in (sums, earlier, inputs, inputs[:, K_TILE:], weights, weights, weights)]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 9)(address)(*pointers, rows, K_TILE // 2)
    return sums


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
    ids=lambda value: getattr(value, "cpu", str(value)),
)
def test_the_same_sums(cpu, weight_format, takes_codes, monkeypatch):
    routine = GroupwiseMicrokernel(layout_of(weight_format), takes_codes)
    loader.load([routine])
    for module in microkernel, groupwise_decode:
        monkeypatch.setattr(module, "host", lambda: cpu)
    monkeypatch.setattr(emit, "call", call_in_halves)
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())
    linker.add_object_file(llvm.ObjectFileRef.from_data(compile_routine(routine)))
    linker.finalize_object()

    rng = np.random.default_rng(0)
    weights = pack_groupwise(coded(rng.standard_normal((PANEL, K_TILE), np.float32), weight_format)).values
    inputs = rng.integers(-20_000, 20_000, (MOST_ROWS, ROW_STRIDE)).astype(np.int16 if takes_codes else np.float32)
    inputs[:, K_TILE:].view(np.float32)[:] = 0.3
    for rows in range(1, MOST_ROWS + 1):
        found = multiply(linker.get_function_address(routine.symbol), inputs, weights, rows)
        assert np.ptp(found[rows - 1]) > 0
        np.testing.assert_array_equal(found, multiply(loader.address_of(routine), inputs, weights, rows))
