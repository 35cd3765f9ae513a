import json
from dataclasses import asdict

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from support import quantized_sources
from support.checkpoints import whole_weight
from support.tiny_models import RECENT_MODELS, TINY_MODELS, edit_config, save_tiny_model, tiny_model
from trtkit.build import build
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.inspection import inspect, render
from trtkit.quantize import quantize
from trtkit.storage.checkpoint import Checkpoint


@pytest.fixture
def llama_7b(tmp_path):
    """Only a config."""
    config = {
        "model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
        "intermediate_size": 11008, "vocab_size": 32000, "max_position_embeddings": 4096,
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_llama_7b(llama_7b):
    found = inspect(llama_7b)

    assert (found.parameters, found.kv_bytes_per_token, found.attention) == (6_738_415_616, 512 * 1024, "MHA")
    assert found.weight_bytes["16-bit"] == 2 * found.parameters
    assert found.layers[0].parts["ffn"].parameters == 3 * 4096 * 11008
    assert found.tp_sizes == [1, 2, 4, 8, 16, 32]
    assert "6,738,415,616" in render(found) and "512 KiB a token" in render(found)


@pytest.mark.parametrize("name", [name for name in TINY_MODELS | RECENT_MODELS if "multimodal" not in name])
def test_parameters_are_those_that_transformers_holds(name, tmp_path):
    model = tiny_model(name)
    model.config.save_pretrained(tmp_path)
    tensors = {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}

    found = inspect(tmp_path, gpu="L4", tp=1 if name.startswith("granite4") else 2)

    unused = 2 * model.config.hidden_size if name.startswith("opt") else 0  # its first two positions
    assert found.parameters + unused == sum(tensor.numel() for tensor in tensors.values())
    assert json.loads(json.dumps(asdict(found)))["family"] in render(found)


@pytest.mark.parametrize("name", ["llama3", "gemma"])
def test_flops_are_those_that_torch_counts(name, tmp_path):
    model, length = tiny_model(name), 20
    model.config.save_pretrained(tmp_path)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.ones(1, length, dtype=torch.long))

    found = inspect(tmp_path, seq_len=length)

    gemms = found.flops_per_token - found.parts["norms"].flops + found.attention_flops_per_token
    assert gemms * length == pytest.approx(counter.get_total_flops(), rel=1e-4)


def test_deepseek_v3_has_its_published_sizes(tmp_path):
    config = {
        "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "num_hidden_layers": 61,
        "num_attention_heads": 128, "intermediate_size": 18432, "moe_intermediate_size": 2048, "n_routed_experts": 256,
        "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128,
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(config))

    found = inspect(tmp_path, gpu="H200", tp=8)

    assert (found.parameters // 10**9, found.active_parameters // 10**9, found.attention) == (671, 37, "MLA")
    assert found.kv_bytes_per_token == 61 * 576 * 2
    assert [(group.first, group.last) for group in found.layers] == [(0, 2), (3, 60)]
    assert [fit.fits for fit in found.fits.values()] == [False, *[True] * 6]
    assert found.obstacles == {
        "native": None,
        "trtllm": "TensorRT-LLM cannot build this deepseek_v3 model (it lacks this architecture)",
        "trtllm-pytorch": None,
        "tensorrt": "its graph has no latent attention or experts",
    }


def test_a_recurrent_state_is_counted_for_each_request(tmp_path):
    transformers.Qwen3NextConfig(architectures=["Qwen3NextForCausalLM"]).save_pretrained(tmp_path)  # the 80B model's
    state, token = 36 * 4 * (32 * 128 * 128 + 3 * 8192), 12 * 2 * 2 * 256 * 2

    few, many = (inspect(tmp_path, gpu="H200", tp=2, batch_size=size, seq_len=16) for size in (1, 2000))

    assert (few.state_bytes_per_request, few.kv_bytes_per_token) == (state, token)
    assert (few.parameters // 10**9, few.recurrent, few.tp_sizes) == (79, "Gated DeltaNet", [1, 2, 4, 8, 16])
    fit, crowded = few.fits["16-bit"], many.fits["16-bit"]
    assert fit.weight_bytes == pytest.approx(few.parameters, rel=0.01) and fit.state_bytes == state // 2
    assert fit.fits and not crowded.fits and crowded.kv_bytes < 2**30
    assert "recurrent state" in many.gpu_obstacles["none"]["trtllm-pytorch"]
    assert "Gated DeltaNet: 32 heads with a state of 128 x 128, in 36 of the layers" in render(few)
    assert "Each of 36 layers like 0" in render(few)


def test_layers_that_share_a_kv_cache_add_nothing_to_it(tmp_path):
    model = tiny_model("gemma4")
    model.config.save_pretrained(tmp_path)
    with torch.no_grad():
        cache = model(torch.ones(1, 1, dtype=torch.long), use_cache=True).past_key_values
    kept = sum(x.keys.numel() + x.values.numel() for x in cache.layers[:2])

    found = inspect(tmp_path)

    assert found.kv_bytes_per_token == 2 * kept and "reading an earlier layer's KV cache" in render(found)


def test_a_checkpoint_in_the_hugging_face_layout_is_sized_as_its_engine(tmp_path):
    source = save_tiny_model("qwen3_next", tmp_path / "model", moe_intermediate_size=96)  # too narrow for INT4's groups
    checkpoint = quantize(source, tmp_path / "checkpoint", quant="int4", layers="all")
    stored, built = inspect(checkpoint), inspect(build(checkpoint, tmp_path / "engine").folder)
    assert stored.stored.recipe.exceptions and stored.family == built.family == "qwen3_next"
    assert stored.weight_bytes == built.weight_bytes and stored.obstacles["native"] is None


def test_fit_on_a_gpu(llama_7b):
    weights, embedding, token = 2 * 6_738_415_616, 2 * 32000 * 4096, 512 * 1024
    room = int(0.9 * 24 * 2**30 - weights) // token

    fit = inspect(llama_7b, gpu="NVIDIA GeForce RTX 4090", batch_size=4, seq_len=1000).fits["16-bit"]

    assert (fit.fits, fit.kv_tokens, fit.kv_bytes) == (True, room, 4000 * token)
    assert fit.decode_tokens_per_s == pytest.approx(4 * 1008e9 / (weights - embedding + 4000 * token), abs=0.1)
    crowded = {"gpu": "4090", "batch_size": room + 1, "seq_len": 1}
    assert [fit.fits for fit in inspect(llama_7b, **crowded).fits.values()] == [False, *[True] * 6]
    assert inspect(llama_7b, **crowded, tp=2).fits["16-bit"].fits


def test_an_8_bit_kv_cache_halves_a_token(llama_7b):
    plain, halved = (inspect(llama_7b, gpu="L40", kv_cache=dtype) for dtype in ("auto", "fp8"))
    assert 2 * halved.kv_bytes_per_token == plain.kv_bytes_per_token and "256 KiB a token, in 8 bits" in render(halved)
    assert halved.fits["16-bit"].kv_tokens // 2 == plain.fits["16-bit"].kv_tokens


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({"gpu": "H20"}, ["ntpr", "ntpr", "ntpr", "ntp"]),
        ({"gpu": "A100"}, ["ntpr", "ntpr", "ntp", "n"]),
        ({"gpu": "GB200"}, ["ntpr", "npr", "ntpr", "ntp"]),
        ({"gpu": "NVIDIA GB10"}, ["ntpr", "ntr", "ntpr", "ntp"]),
        ({"gpu": "T4"}, ["", "", "", ""]),
        ({"gpu": "B300", "kv_cache": "int8"}, ["n", "n", "n", "n"]),
        # Only 8-bit weights leave room for these requests, and TensorRT-LLM dequantizes weight-only FP8.
        ({"gpu": "L4", "batch_size": 6}, ["", "ntpr", "nr", "ntp"]),
        ({"gpu": "L4", "batch_size": 6, "tp": 2}, ["tp", "ntpr", "ntpr", "ntp"]),
    ],
)
def test_model_format_and_gpu_are_judged_together(options, runs, llama_7b):
    """For none, int8, fp8 and fp8-w8a8."""
    letters = {"native": "n", "trtllm": "t", "trtllm-pytorch": "p", "tensorrt": "r"}
    found = inspect(llama_7b, **options)
    rows = (found.gpu_obstacles[quant] for quant in ("none", "int8", "fp8", "fp8-w8a8"))
    assert ["".join(letters[x] for x in row if not row[x]) for row in rows] == runs
    assert all(why[1:] in render(found) for row in found.gpu_obstacles.values() for why in row.values() if why)


def test_four_bits_are_sized_with_their_scales(llama_7b):
    found, ffn = inspect(llama_7b, gpu="H100"), 32 * 3 * 4096 * 11008
    rest = found.weight_bytes["16-bit"] - 2 * ffn
    assert found.weight_bytes["int4 ffn"] - rest == ffn * (4 + 16 / 128) / 8
    assert found.weight_bytes["nvfp4 ffn"] - rest == pytest.approx(ffn * 4.5 / 8, rel=2e-3)
    assert list(found.gpu_obstacles) == ["none", "int8", "fp8", "fp8-w8a8", "int4", "nvfp4", "nvfp4-w4a4"]

    edit_config(llama_7b, hidden_size=160, num_attention_heads=2, intermediate_size=96)
    found = inspect(llama_7b, gpu="H100")
    assert "int4 ffn" not in found.weight_bytes and "groups of 64" in found.gpu_obstacles["int4"]["native"]


def test_a_quantized_source_shows_its_tool_and_without_weights_no_size(llama_7b):
    found = inspect(quantized_sources.FOLDER / "gptq_actorder")
    assert list(found.weight_bytes) == ["as stored"] and 4 < found.bits_per_weight < 8 and "GPTQ" in render(found)
    edit_config(llama_7b, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 128})
    found = inspect(llama_7b)
    assert "GPTQ" in found.quantized_by and found.bits_per_weight is None and found.obstacles["native"] is None


@pytest.mark.parametrize("name", ["llama3", "qwen2_moe"])
def test_a_checkpoint_and_its_engine_show_what_they_hold(name, tmp_path):
    source = save_tiny_model(name, tmp_path / "model")
    checkpoint = Checkpoint(quantize(source, tmp_path / "checkpoint", layers="all", tp=2))
    built = build(checkpoint.folder, tmp_path / "engine", max_seq_len=100)
    weights = [whole_weight(checkpoint, key) for key in checkpoint.inventory]

    found, engine = inspect(checkpoint.folder), inspect(built.folder)

    size = sum(weight.values.nbytes + (0 if weight.scales is None else weight.scales.nbytes) for weight in weights)
    assert found.weight_bytes == {"as stored": size} and inspect(source).weight_bytes["8-bit all"] == size
    assert "int8 weight-only, all layers" in render(found) and "tp 2, pp 1, ep 1" in render(found)
    assert all(text in render(engine) for text in ("max_seq_len 100", *built.fusions))


def test_each_gpu_holds_what_the_first_rank_file_does(tmp_path):
    checkpoint = convert(save_tiny_model("mixtral", tmp_path / "model"), tmp_path / "checkpoint", tp=4)
    data = (checkpoint / "rank0.safetensors").read_bytes()
    size = len(data) - 8 - int.from_bytes(data[:8], "little")
    assert inspect(checkpoint, gpu="h100").fits["as stored"].weight_bytes == size


def test_obstacles_depend_on_the_config(llama_7b):
    edit_config(llama_7b, model_type="qwen3")
    assert inspect(llama_7b).obstacles == {
        "native": None,
        "trtllm": "TensorRT-LLM cannot build this qwen3 model (not with as many KV heads as query heads)",
        "trtllm-pytorch": None,
        "tensorrt": None,
    }
    edit_config(llama_7b, quantization_config={"quant_method": "bitsandbytes"})
    assert "already quantized" in inspect(llama_7b).obstacles["native"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "H300"}, "Choose from T4"),
        ({"batch_size": 0}, "batch_size"),
        ({"tp": 3}, "Sizes of tp that work"),
        ({"kv_cache": "int4"}, "Unknown KV cache"),
    ],
)
def test_bad_options(options, message, llama_7b):
    with pytest.raises(TrtkitError, match=message):
        inspect(llama_7b, **options)
