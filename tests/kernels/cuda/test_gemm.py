import pytest
import torch

from support.gpu import DEVICE, FLOAT_FORMATS, INTERPRETED, TOLERANCE, needs_gpu, relative_error
from trtkit.kernels.cuda.gemm.cublas import cublas_gemm
from trtkit.kernels.cuda.gemm.gemv import gemv
from trtkit.kernels.cuda.gemm.kernel import gemm
from trtkit.kernels.cuda.gemm.matrix import Matrix
from trtkit.model.formats import FORMATS


def multiply(form, x, matrix, dtype):
    if form == "gemv":
        return torch.stack([gemv(row[None], matrix, dtype)[0, 0] for row in x])
    return {"gemm": gemm, "cublas": cublas_gemm}[form](x, matrix, dtype).sum(0)


def exact(values):
    return (values.view(torch.float8_e4m3fn) if values.dtype == torch.uint8 else values).double()


def check(form, tokens, rows, inputs, code_format, float_format, gated):
    torch.manual_seed(0)
    dtype = getattr(torch, float_format)
    values, scales = torch.randn(rows, inputs, device=DEVICE), None
    if code_format:
        scales = (0.5 + torch.rand(rows, device=DEVICE)) / (30 * inputs**0.5)
        values = (30 * values).clamp(-127, 127)
        values = values.to(torch.int8) if code_format == "int8" else values.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        values = (values / inputs**0.5).to(dtype)
    bias, x = torch.randn(rows, device=DEVICE).to(dtype), torch.randn(tokens, inputs, device=DEVICE).to(dtype)

    expected = x.double() @ exact(values).T * (1 if scales is None else scales) + bias
    if gated:
        gate, up = expected.chunk(2, dim=1)
        expected = torch.nn.functional.silu(gate) * up
    result = multiply(
        form,
        x,
        Matrix(values, FORMATS[code_format or float_format], scales, bias, "silu" if gated else "", gated),
        dtype,
    )
    assert relative_error(result.double().cpu(), expected.cpu(), axis=1).max() < TOLERANCE[float_format] / 2


@pytest.mark.parametrize("float_format", FLOAT_FORMATS)
@pytest.mark.parametrize("code_format", [None, "int8", "fp8"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("form", "tokens"), [("gemv", 1), ("gemm", 3), ("gemm", 150), ("cublas", 5)])
def test_gemms_at_sizes_that_fit_no_tile(form, tokens, gated, code_format, float_format):
    check(form, tokens, 74, 2232, code_format, float_format, gated)


def test_rows_that_the_tma_cannot_copy():
    check("gemm", 70, 74, 203, "int8", "float16", False)


@needs_gpu
@pytest.mark.parametrize("code_format", ["int8", "fp8"])
@pytest.mark.parametrize(("rows", "inputs", "gated"), [(28672, 4096, True), (4096, 14336, False)])
@pytest.mark.parametrize(
    ("form", "tokens"), [("gemv", 1), *(("gemm", n) for n in (16, 32, 64, 128, 300, 4096)), ("cublas", 2048)]
)
def test_gemms_at_real_sizes(form, tokens, rows, inputs, gated, code_format):
    check(form, tokens, rows, inputs, code_format, "bfloat16", gated)


@pytest.mark.parametrize("float_format", FLOAT_FORMATS)
@pytest.mark.parametrize(("code_format", "code_type"), [("int8", torch.int8), ("fp8", torch.uint8)])
@pytest.mark.parametrize("form", ["gemm", "cublas"] + ([] if INTERPRETED else ["gemv"]))
def test_every_code_is_dequantized_exactly(form, code_format, code_type, float_format):
    dtype = getattr(torch, float_format)
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(code_type)
    codes[exact(codes).isnan()] = 0
    codes = torch.stack([codes.roll(shift) for shift in range(4)])
    matrix = Matrix(codes, FORMATS[code_format], torch.ones(4, device=DEVICE))
    assert multiply(form, torch.eye(256, dtype=dtype, device=DEVICE), matrix, dtype).T.double().equal(exact(codes))
