from dataclasses import replace

import pytest

from support.gpu import DEVICE, INTERPRETED, TOLERANCE
from support.specs import BASE, SPECS, random_weights
from trtkit.errors import TrtkitError
from trtkit.kernels.cuda import ops
from trtkit.kernels.panels import pack_weight
from trtkit.runtime import cuda_check


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(cuda_check, "_STEPS", [(4, 0, 1), (1, 0, 0)])


def stored(spec):
    return {name: pack_weight(weight) for name, weight in random_weights(spec, "float16", "int8").items()}


@pytest.mark.parametrize("name", SPECS)
def test_the_gpu_agrees_with_the_cpu(name):
    spec = SPECS[name] if SPECS[name].latent else replace(SPECS[name], layers=1)
    assert cuda_check.difference_from_cpu(spec, stored(spec), DEVICE) < TOLERANCE["float16"]


def test_a_wrong_kernel_is_refused_and_a_pass_is_remembered(monkeypatch, tmp_path):
    spec, right = replace(BASE, layers=1), ops.vector_product
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path))
    with monkeypatch.context() as broken:
        broken.setattr(ops, "vector_product", lambda *args, **options: right(*args, **options).flip(-1))
        with pytest.raises(TrtkitError, match="differ from those on the CPU"):
            cuda_check.check_once(spec, stored(spec), DEVICE)

    cuda_check.check_once(spec, stored(spec), DEVICE)
    monkeypatch.setattr(cuda_check, "difference_from_cpu", lambda *_: pytest.fail("checked again"))
    cuda_check.check_once(spec, stored(spec), DEVICE)
