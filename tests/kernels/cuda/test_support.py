"""What the GPU's kernels were not told of is refused, and every weight has a place."""

import subprocess
import sys
from dataclasses import dataclass, fields, replace

import pytest

from support.gpu import on_device
from support.specs import BASE, UNEVEN, coded, random_weights
from trtkit.errors import TrtkitError
from trtkit.kernels.cuda import weights as device_weights
from trtkit.kernels.cuda.state import DeviceState, block_bytes
from trtkit.model.formats import INT4
from trtkit.model.kv_plan import LayerCache
from trtkit.model.limits import Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo, inventory

LIMITS = Limits(1, 32, 32)


@dataclass(frozen=True)
class WithSinks(ModelSpec):
    sinks: bool = False


def test_the_allow_lists_need_no_heavy_library():
    modules = "trtkit.kernels.cuda.support, trtkit.kernels.onnx.formats"
    code = f"import sys, {modules}; print(sys.modules.keys() & {{'torch', 'triton', 'onnx'}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (WithSinks(**{field.name: getattr(BASE, field.name) for field in fields(BASE)}, sinks=True), "sinks"),
        (replace(BASE, activation="relu2"), "relu2"),
        (BASE.overriding([1], activation="relu2"), "activation"),
    ],
)
def test_an_unknown_setting_is_refused(spec, cause):
    weights = random_weights(BASE, "float32")
    with pytest.raises(TrtkitError, match=f"do not support.*{cause}"):
        on_device(spec, weights)
    with pytest.raises(TrtkitError, match=f"do not support.*{cause}"):
        DeviceState(spec, on_device(BASE, weights), LIMITS, 1)


def test_unknown_formats_are_refused():
    weights = random_weights(BASE, "float32", "int8")
    with pytest.raises(TrtkitError, match="KV cache in int4"):
        DeviceState(BASE, on_device(BASE, weights), LIMITS, 1, [LayerCache("auto"), LayerCache("int4")])
    weights["layers.1.ffn.down"] = coded(
        weights["layers.1.ffn.down"].dequantized(), replace(INT4, has_group_index=True)
    )
    with pytest.raises(TrtkitError, match="int4-actorder weights"):
        on_device(BASE, weights)


def test_a_gate_is_not_fused_with_another_format():
    weights = random_weights(BASE, "float32", "int8")
    weights["layers.0.ffn.gate"] = random_weights(BASE, "float32", "fp8")["layers.0.ffn.gate"]
    with pytest.raises(TrtkitError, match="same format as its gate"):
        on_device(BASE, weights)


def with_extra_weight(monkeypatch, extra):
    monkeypatch.setattr(device_weights, "inventory", lambda spec: inventory(spec) | {extra.name: extra})
    weights = random_weights(BASE, "float32")
    return on_device(BASE, weights | {extra.name: weights["layers.0.ffn.up"]})


@pytest.mark.parametrize("input_kind", [None, "qkv", "ffn.up"])
def test_a_new_matrix_called_gate_stands_alone(input_kind, monkeypatch):
    extra = WeightInfo("attention.gate", (168, 96), "attention", 0, input_kind=input_kind)
    matrices = with_extra_weight(monkeypatch, extra).matrices
    assert (matrices[extra.name].rows, matrices[extra.name].activation) == (168, "")
    assert (matrices["layers.0.qkv"].rows, matrices["layers.0.ffn.up"].rows) == (320, 2 * 168)


@pytest.mark.parametrize(
    "extra",
    [WeightInfo("sinks", (6,), "bias", 0), WeightInfo("head.bias", (203,), "bias", bias_of=inventory(BASE)["head"])],
)
def test_a_weight_that_no_kernel_reads_is_an_error(extra, monkeypatch):
    with pytest.raises(TrtkitError, match=f"reads the weight {extra.name}"):
        with_extra_weight(monkeypatch, extra)


def test_a_block_takes_the_bytes_that_were_planned():
    kv_plan = [LayerCache(dtype) for dtype in ("int8", "auto", "fp8", "auto", "fp8")]
    weights = on_device(UNEVEN, random_weights(UNEVEN, "float16"))
    pages = DeviceState(UNEVEN, weights, LIMITS, 1, kv_plan).pages
    tensors = [tensor for own in pages for tensor in (own.keys, own.values, own.key_scales, own.value_scales)]
    assert block_bytes(UNEVEN, weights.dtype, kv_plan) == sum(x.nbytes for x in tensors if x is not None)
