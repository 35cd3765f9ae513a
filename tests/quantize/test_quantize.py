import json
import os
import subprocess
import sys
from fnmatch import fnmatchcase

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import whole_weight
from support.tiny_models import edit_tensors, save_tiny_model, stored_weights
from trtkit.build import build
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.quantize import quantize
from trtkit.storage.checkpoint import Checkpoint

DOWN = "model.layers.1.mlp.down_proj.weight"
formats = pytest.mark.parametrize("quant", ["int8", "fp8"])


@formats
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2_moe", "granitemoe", "deepseek_v3"])
def test_each_value_is_within_half_a_step_of_the_original(name, quant, tmp_path):
    source = save_tiny_model(name, tmp_path / "model")
    exact = Checkpoint(convert(source, tmp_path / "float"))
    rounded = Checkpoint(quantize(source, tmp_path / "out", quant=quant, layers="all"))
    for key, info in exact.inventory.items():
        original, weight = whole_weight(exact, key).dequantized(), whole_weight(rounded, key)
        assert (weight.scales is not None) == (info.role in ("ffn", "attention", "head")), key
        step = 0 if weight.scales is None else weight.scales[..., None]
        if quant == "fp8" and weight.scales is not None:
            step = np.maximum(np.abs(original) / 8, step / 512)
        assert (np.abs(weight.dequantized() - original) <= step * 0.5001).all(), key


def test_each_expert_has_its_own_fp8_scale_shared_by_gate_and_up(tmp_path):
    source = save_tiny_model("mixtral", tmp_path / "model")
    exact = load_file(convert(source, tmp_path / "float") / "rank0.safetensors")
    stored = load_file(quantize(source, tmp_path / "out", quant="fp8") / "rank0.safetensors")
    for module in ("transformer.layers.0.mlp.fc", "transformer.layers.0.mlp.proj"):
        peaks = exact[f"{module}.weight"].float().abs().amax(dim=(1, 2))
        assert torch.equal(stored[f"{module}.weights_scaling_factor"], peaks[:, None] / 448)


@formats
@pytest.mark.parametrize("outlier", [0, 3e38])
def test_zeros_and_outliers_get_finite_positive_scales(quant, outlier, tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    with edit_tensors(source) as tensors:
        tensors[DOWN].zero_()[7, 9] = outlier

    weight = Checkpoint(quantize(source, tmp_path / "out", quant=quant)).block("layers.1.ffn.down")

    assert np.isfinite(weight.scales).all() and (weight.scales > 0).all()
    np.testing.assert_allclose(weight.dequantized(), tensors[DOWN].float(), rtol=1e-6)


@pytest.mark.parametrize("quant", ["int8", "fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", [DOWN, "model.layers.0.self_attn.k_proj.weight", "model.norm.weight"])
def test_a_value_that_is_not_finite_is_named(name, value, quant, tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    with edit_tensors(source) as tensors:
        tensors[name].view(-1)[77] = value
    with pytest.raises(TrtkitError, match=f"{name} holds NaN or infinite values"):
        quantize(source, tmp_path / "out", quant=quant)
    assert list(tmp_path.iterdir()) == [source]


@formats
@pytest.mark.parametrize("layers", ["ffn", "all"])
@pytest.mark.parametrize("name", ["gemma3", "gpt2", "qwen2_moe", "deepseek_v3"])
def test_each_matrix_has_a_scale_or_matches_an_exclusion(name, layers, quant, tmp_path):
    output = quantize(save_tiny_model(name, tmp_path / "model"), tmp_path / "out", quant=quant, layers=layers)
    block = json.loads((output / "config.json").read_text())["quantization"]
    tensors = load_file(output / "rank0.safetensors")

    assert block["quant_algo"] == {"int8": "W8A16", "fp8": "FP8"}[quant]
    for key, tensor in tensors.items():
        if tensor.ndim > 1 and not key.endswith("scaling_factor"):
            module = key.removesuffix(".weight")
            for spelling in (module, key):
                excluded = any(fnmatchcase(spelling, pattern) for pattern in block["exclude_modules"])
                assert (f"{module}.weights_scaling_factor" in tensors) == (tensor.dtype.itemsize == 1) != excluded, key


_ON_A_PLAIN_CPU = """
import re, sys
from pathlib import Path
from trtkit.quantize import quantize

for folder in sys.argv[1:]:
    for quant in ("int8", "fp8"):
        quantize(folder, f"{folder}-{quant}", quant=quant)
    print(re.search(r"VmHWM:\\s*(\\d+) kB", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_bytes_do_not_depend_on_the_cpu_nor_memory_on_the_depth(tmp_path):
    width = {"hidden_size": 256, "intermediate_size": 2048}
    shallow, deep = (save_tiny_model("llama", tmp_path / str(n), num_hidden_layers=n, **width) for n in (4, 32))
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default", "PYTHONPATH": os.pathsep.join(sys.path)}
    # Left to adapt, glibc keeps up to 25 MB of freed blocks, depending on how the threads interleave.
    environment["MALLOC_MMAP_THRESHOLD_"] = str(2**17)

    peaks = subprocess.check_output([sys.executable, "-c", _ON_A_PLAIN_CPU, shallow, deep], env=environment).split()

    assert (int(peaks[1]) - int(peaks[0])) * 1024 < (deep / "model.safetensors").stat().st_size / 5
    for quant in ("int8", "fp8"):
        assert stored_weights(quantize(shallow, tmp_path / quant, quant=quant)) == stored_weights(f"{shallow}-{quant}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "int3"}, "Unknown format 'int3'"),
        ({"quant": "none"}, "use `trtkit convert`"),
        ({"layers": "mlp"}, "Choose ffn or all"),
        ({"dtype": "int8"}, "Unknown dtype"),
    ],
)
def test_a_bad_option_is_refused_before_the_model_is_looked_for(options, message, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        quantize(tmp_path / "absent", tmp_path / "out", **options)


def test_later_stages_are_refused(tmp_path):
    checkpoint = quantize(save_tiny_model("llama", tmp_path / "model"), tmp_path / "int8")
    with pytest.raises(TrtkitError, match="already quantized"):
        quantize(checkpoint, tmp_path / "out", quant="fp8")
    with pytest.raises(TrtkitError, match="is an engine"):
        quantize(build(checkpoint, tmp_path / "engine").folder, tmp_path / "out")


def test_torch_keeps_its_threads(tmp_path):
    threads = torch.get_num_threads()
    quantize(save_tiny_model("llama", tmp_path / "model"), tmp_path / "out")
    assert torch.get_num_threads() == threads
