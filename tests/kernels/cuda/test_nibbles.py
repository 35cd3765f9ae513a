"""The GPU's kernels on 4-bit codes."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.gpu import DEVICE, FLOAT_FORMATS, INTERPRETED, TOLERANCE, needs_gpu, on_device, relative_error, run_steps
from support.plain_ops import nearest_nvfp4, plain_logits
from support.specs import BASE, coded, random_weights
from trtkit.kernels.cuda.decoder import CudaDecoder
from trtkit.kernels.cuda.gemm import nibbles
from trtkit.kernels.cuda.gemm.cublas import cublas_gemm
from trtkit.kernels.cuda.gemm.gemv import gemv
from trtkit.kernels.cuda.gemm.input_rounding import round_to_nvfp4
from trtkit.kernels.cuda.gemm.kernel import gemm
from trtkit.kernels.cuda.gemm.paths import GEMM_PATHS
from trtkit.kernels.cuda.state import DeviceState
from trtkit.kernels.cuda.weights import fetch_weight, quantized_matrix
from trtkit.kernels.panels import pack_weight
from trtkit.model.formats import BFLOAT16, FLOAT4, FLOAT8, FP8, FP8_BLOCK, INT4, INT4_G64, MXFP4, NVFP4, NVFP4_W4A4
from trtkit.model.layers import Experts
from trtkit.model.limits import Limits
from trtkit.model.weights import Weight
from trtkit.runtime.transformers.cuda_gemm import CudaGemm, cuda_gemm

ASYMMETRIC = replace(INT4, group_size=32, has_zero_points=True)
SMALL = replace(BASE, layers=1, vocab_size=16, hidden_size=32, heads=2, kv_heads=1, ffn_width=64)
FORMS = [("gemv", 1), ("gemm", 3), ("gemm", 150), ("cublas", 5)]


def matrix_of(weights, bias=None, activation=""):
    parts = [fetch_weight(pack_weight(weight), weight.values.shape, DEVICE) for weight in weights]
    return quantized_matrix(parts, bias, activation)


def multiply(form, x, matrix):
    if form == "gemv":
        return torch.stack([gemv(row[None], matrix, x.dtype)[0, 0] for row in x]).double().cpu().numpy()
    return {"gemm": gemm, "cublas": cublas_gemm}[form](x, matrix, x.dtype).sum(0).double().cpu().numpy()


def random_weight(rng, rows, inputs, own):
    """Its groups differ in size, and INT4's scales in sign."""
    sizes = np.repeat(rng.uniform(0.1, 2, (rows, -(-inputs // 16))), 16, axis=1)[:, :inputs]
    weight = coded((rng.standard_normal((rows, inputs)) * sizes / inputs**0.5).astype(np.float32), own)
    if own.is_integer and own.group_size:
        weight.group_scales[rng.random(weight.group_scales.shape) < 0.5] *= -1
        weight.values[:, ::7] = -8
    return weight


def check(form, tokens, outputs, inputs, own, float_format, gated):
    rng, dtype = np.random.default_rng(0), getattr(torch, float_format)
    weights = [random_weight(rng, outputs, inputs, own) for _ in range(1 + gated)]
    x, bias = (torch.tensor(rng.standard_normal(shape)).to(dtype) for shape in ((tokens, inputs), outputs << gated))
    expected = x.double() @ torch.tensor(np.concatenate([weight.dequantized() for weight in weights])).double().T + bias
    if gated:
        expected = torch.nn.functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    result = multiply(form, x.to(DEVICE), matrix_of(weights, bias.to(DEVICE), "silu" if gated else ""))
    assert relative_error(result, expected.numpy(), axis=1).max() < TOLERANCE[float_format] / 2


@pytest.mark.parametrize("own", [INT4, NVFP4], ids=str)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("form", "tokens"), FORMS)
def test_sizes_that_fit_no_tile(form, tokens, gated, own):
    for float_format in [FLOAT_FORMATS[gated]] if INTERPRETED else FLOAT_FORMATS:
        check(form, tokens, 10 if form == "gemv" else 38, 4224 if form == "gemv" else 1152, own, float_format, gated)


@pytest.mark.parametrize("own", [x for x in GEMM_PATHS if x.bits == 4 and not x.quantizes_activations], ids=str)
def test_every_listed_format_with_a_short_last_group(own):
    for form in ("gemv", "gemm", "cublas"):
        check(form, 1, 10, 296, own, "float32", gated=False)


@needs_gpu
@pytest.mark.parametrize("own", [INT4, NVFP4, ASYMMETRIC], ids=str)
@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(14336, 4096, True), (4096, 14336, False)])
@pytest.mark.parametrize(("form", "tokens"), [("gemv", 1), ("gemm", 16), ("gemm", 300), ("cublas", 2048)])
def test_real_sizes(form, tokens, outputs, inputs, gated, own):
    check(form, tokens, outputs, inputs, own, "bfloat16", gated)


@pytest.mark.parametrize("own", [INT4_G64, NVFP4, MXFP4], ids=str)
@pytest.mark.parametrize("form", ["gemv", "gemm", "cublas"])
def test_every_code_in_every_place_is_exact(form, own):
    rng = np.random.default_rng(0)
    codes = ((np.arange(16)[:, None] + rng.integers(16, size=64)) % 16).astype(np.uint8).view(own.dtype)
    scales = (2.0 ** rng.integers(-3, 3, (16, own.groups(64)))).astype(np.float32)
    weight = Weight(codes, own, np.ones(16, np.float32) if own == NVFP4 else None, group_scales=scales)
    # With few digits, so that no sum is rounded.
    x = rng.integers(-1, 2, (3, 64)) if form == "gemv" else np.eye(64)
    for float_format in FLOAT_FORMATS[:1] if form == "gemv" else FLOAT_FORMATS:
        result = multiply(form, torch.tensor(x, device=DEVICE).to(getattr(torch, float_format)), matrix_of([weight]))
        assert np.array_equal(result, x @ weight.dequantized().T)


def test_every_e4m3_scale_is_read_exactly():
    scales = np.arange(127, dtype=np.uint8).view(FLOAT8).astype(np.float32)[None]
    weight = Weight(np.full((1, 16 * 127), 1.5, FLOAT4), NVFP4, np.ones(1, np.float32), group_scales=scales)
    x = torch.eye(16 * 127, dtype=torch.float16, device=DEVICE)[::16].contiguous()
    assert np.array_equal(multiply("cublas", x, matrix_of([weight])).T, 1.5 * scales)


@pytest.mark.parametrize("own", [INT4, NVFP4, FP8], ids=str)
def test_the_transformers_backend_uses_these_kernels(own):
    rng = np.random.default_rng(0)
    weight, x = random_weight(rng, 10, 128, own), rng.standard_normal((2, 3, 128)).astype(np.float16)
    multiply = cuda_gemm(weight, torch.device(DEVICE), torch.float16)
    assert isinstance(multiply, CudaGemm)
    result = multiply(torch.tensor(x, device=DEVICE)).cpu().numpy()
    assert relative_error(result, x @ weight.dequantized().T) < TOLERANCE["float16"]


def run_assembly(source, dtype, *operands):
    """Follows the PTX manual for the few instructions used. Operands and results are arrays of 16-bit elements."""
    registers = {f"${4 + index}": operand.view(np.uint32) for index, operand in enumerate(operands)}

    def fma(*pairs):
        a, b, c = (np.broadcast_to(x, registers["$4"].shape).copy().view(dtype).astype(np.float64) for x in pairs)
        return (a * b + c).astype(dtype).view(np.uint32)

    def lop3(a, b, c, table):
        terms = ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1)
        return sum(terms)

    meanings = {"mov.b32": lambda a: a, "and.b32": np.bitwise_and, "shl.b32": np.left_shift, "shr.b32": np.right_shift}
    meanings |= {"lop3.b32": lop3, "fma.rn.f16x2" if dtype == np.float16 else "fma.rn.bf16x2": fma}
    for statement in source.strip("{ }").split(";")[1:-1]:
        opcode, target, *names = re.findall(r"[\w$.]+", statement)
        values = (registers[name] if name in registers else np.uint32(int(name, 0)) for name in names)
        registers[target] = meanings[opcode](*values)
    return [registers[f"${index}"].view(dtype).astype(np.float64) for index in range(4)]


@pytest.mark.parametrize(
    ("name", "dtype", "magic", "bias"), [("FLOAT16", np.float16, 1024, 2.0**14), ("BFLOAT16", BFLOAT16, 128, 2.0**126)]
)
def test_the_assembly_that_the_interpreter_skips(name, dtype, magic, bias):
    rng = np.random.default_rng(0)
    words = rng.permutation(2**16).astype(np.uint16)
    codes = [(words >> 4 * k & 15).astype(np.uint8) for k in range(4)]
    (scales, late_scales), zeros = rng.integers(-15, 16, (2, 2**16)) / 8, rng.integers(-1, 17, 2**16)

    operands = words, scales.astype(dtype), (-magic - zeros).astype(dtype)
    found = run_assembly(getattr(nibbles, f"_INT4_TO_{name}").value, dtype, *operands)
    assert np.array_equal(found, (codes - zeros) * scales)

    operands = words, (scales * bias).astype(dtype), (late_scales * bias).astype(dtype)
    found = run_assembly(getattr(nibbles, f"_FP4_TO_{name}").value, dtype, *operands)
    assert np.array_equal(
        found, np.array(codes).view(FLOAT4).astype(float) * [scales, scales, late_scales, late_scales]
    )


def test_inputs_are_rounded_to_nvfp4_with_ties_to_even():
    rng = np.random.default_rng(0)
    values = rng.integers(-24, 25, (70, 48)) / 4 * 2.0 ** rng.integers(-18, 8, (70, 1))
    values[:, 0], values[3] = 6 * 2.0 ** np.ceil(np.log2(np.abs(values).max(1) / 6)), 0
    found = round_to_nvfp4(torch.tensor(values, dtype=torch.float32, device=DEVICE), 2.0**-4).cpu().numpy()
    # A GPU's division is not exact, so there a tie may go either way.
    assert (found == nearest_nvfp4(values, 2.0**-4)).mean() >= (1 if INTERPRETED else 0.8)


@pytest.mark.parametrize(
    ("own", "experts"), [(NVFP4_W4A4, None), (ASYMMETRIC, Experts(3, 2, 32)), (FP8_BLOCK, Experts(2, 1, 16))]
)
def test_a_model_with_parts_in_other_formats(own, experts):
    spec, limits, tokens = replace(SMALL, experts=experts), Limits(1, 32, 32), [5, 6, 7, 8]
    weights = random_weights(spec, "float32", own, ("ffn", "attention"))
    weights["layers.0.out"] = random_weights(spec, "float32", "int8", ("attention",))["layers.0.out"]
    state = DeviceState(spec, on_device(spec, weights), limits, 1)
    decoder = CudaDecoder(state, limits)
    [logits] = run_steps(lambda batch: decoder.run(batch).cpu().numpy(), [tokens], [(3,), (1,)], 1)
    # On a GPU, TF32 moves some 4-bit activations to the next code.
    tolerance = 0.3 if own.quantizes_activations and not INTERPRETED else TOLERANCE["float32"]
    assert relative_error(logits, plain_logits(spec, weights, tokens), axis=1).max() < tolerance
    qkv = state.weights.matrices["layers.0.qkv"]
    assert own.bits == 8 or 2 * qkv.values.nbytes == qkv.rows * qkv.inputs
