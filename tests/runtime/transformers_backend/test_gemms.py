"""A matrix in any format, against its dequantized values."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.specs import coded
from trtkit.kernels.cpu.standalone import MAX_ROWS, GemmWorkspace
from trtkit.model.formats import BFLOAT16, FP8, FP8_BLOCK, FP8_CHANNEL, INT4, INT8, MXFP4, NVFP4
from trtkit.model.weights import Weight
from trtkit.runtime.transformers import gemms
from trtkit.runtime.transformers.gemms import CpuGemm, TiledGemm

CPU = torch.device("cpu")
ASYMMETRIC = replace(INT4, has_zero_points=True, has_group_index=True)


def weight_in(weight_format, rows=70, columns=256):
    values = np.random.default_rng(0).standard_normal((rows, columns), np.float32)
    return (coded(values, weight_format) if weight_format else Weight.floats(values.astype(BFLOAT16))).select()


def check(gemm, weight, counts, device=CPU, dtype=torch.float32, tolerance=1e-5):
    matrix = torch.from_numpy(weight.dequantized()).double()
    for count in counts:
        x = torch.randn(count, 2 * gemm.inputs, generator=torch.manual_seed(0)).to(dtype)[:, ::2]
        found = gemm(x[None].to(device))
        assert (found.shape, found.dtype) == ((1, count, gemm.outputs), dtype)
        torch.testing.assert_close(found[0].cpu().double(), x.double() @ matrix.T, rtol=0, atol=16 * tolerance)
    indices = torch.tensor([[69, 0, 33]])
    torch.testing.assert_close(gemm.rows(indices.to(device)).cpu().double(), matrix[indices], rtol=0, atol=tolerance)


@pytest.mark.parametrize("weight_format", [None, INT8, FP8, FP8_BLOCK, INT4, ASYMMETRIC, NVFP4, MXFP4], ids=str)
def test_tiles_hold_no_more_than_the_format(weight_format, monkeypatch):
    monkeypatch.setattr(gemms, "_CPU_TILE", 32 * 256)
    weight = weight_in(weight_format, columns=200 if weight_format is FP8_BLOCK else 256)
    gemm = TiledGemm(weight, CPU)
    check(gemm, weight, (0, 1, 5))
    held = sum(x.nbytes for x in vars(gemm).values() if isinstance(x, torch.Tensor) and x is not gemm._table)
    assert held <= 1.05 * weight.format.nbytes(weight.values.shape)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_cpu_kernel_shares_its_workspace_among_matrices(threads):
    workspace = GemmWorkspace(threads)
    assert workspace.threads == threads, "torch's OpenMP runtime was not found"
    weights = [weight_in(None, columns=131), weight_in(INT8, rows=300), weight_in(INT4)]
    for gemm, weight in [(CpuGemm(weight, workspace), weight) for weight in weights]:
        check(gemm, weight, (0, 1, MAX_ROWS + 3))
        with pytest.raises(ValueError, match="inputs"):
            gemm(torch.zeros(1, gemm.inputs - 1))


@pytest.mark.parametrize("weight_format", [None, INT8, FP8, FP8_CHANNEL, INT4, NVFP4], ids=str)
def test_on_a_gpu(weight_format):
    from support.gpu import DEVICE, TOLERANCE
    from trtkit.runtime.transformers.cuda_gemm import cuda_gemm

    weight, device = weight_in(weight_format), torch.device(DEVICE)
    gemm = cuda_gemm(weight, device, torch.float16)
    check(gemm, weight, (0, 1, 3), device, torch.float16, TOLERANCE["float16"])
    check(gemm, weight, (2,), device)  # as the self-check multiplies
