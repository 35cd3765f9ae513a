import pytest
import torch

from trtkit.kernels.cpu.jit.target import HostCpu
from trtkit.measure import onednn


def test_gemms_keep_float32_and_the_setting_is_put_back(monkeypatch):
    monkeypatch.setattr(onednn, "host", lambda: HostCpu("x86_64", "znver5", "+avx2,+avx512bw"))
    first, second = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision
    with pytest.raises(KeyError), onednn.gemms_in_onednn():
        product = first @ second
        raise KeyError
    assert (product - first.double() @ second.double()).abs().max() < 1e-3  # bfloat16 would err by 0.2
    assert torch.backends.mkldnn.matmul.fp32_precision == before
