"""`trtllm-build`: its flags, the builder's overrides and the files that it saves."""

import argparse
import copy
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

from safetensors.torch import save_file

from tensorrt_llm._common import default_net
from tensorrt_llm.models import MODEL_MAP, PretrainedConfig
from tensorrt_llm.strict import API


def main():
    parser = argparse.ArgumentParser(prog="trtllm-build", allow_abbrev=False)
    for flag, known in API["flags"].items():
        value = {"type": int if known.get("type") == "int" else str, "choices": known.get("choices")}
        parser.add_argument(
            flag, default=known.get("default"), **value if known["takes_value"] else {"action": "store_true"}
        )
    args = parser.parse_args()
    assert not args.checkpoint_dir.lower().endswith(".json"), "this builds random weights"

    output, stored = Path(args.output_dir), PretrainedConfig.from_json_file(Path(args.checkpoint_dir) / "config.json")
    assert stored.algorithm != "MIXED_PRECISION" or (Path(args.checkpoint_dir) / "quant_cfg.json").exists()
    output.mkdir(exist_ok=True)
    model_class = (
        runpy.run_path(args.model_cls_file)[args.model_cls_name]
        if args.model_cls_file
        else MODEL_MAP[stored.architecture]
    )
    for rank in range(stored.mapping.world_size):
        config = copy.deepcopy(stored)
        config.set_rank(rank)
        config.logits_dtype = args.logits_dtype or config.logits_dtype
        model = model_class.from_checkpoint(args.checkpoint_dir, config=config)
        assert model.config.mapping.rank == rank
        if args.use_fused_mlp == "enable":
            _check_gate_up_fusion(model)
        if args.reduce_fusion == "enable" and config.architecture == "Gemma2ForCausalLM":
            assert not config.fields["attn_bias"], "it adds the bias to the pair that the fused all-reduce returns"
        _check_int8_plugin(model)
        facts = {"config": json.dumps(model.config.fields), "epsilons": json.dumps(model.epsilons)}
        save_file(model.weights, output / f"rank{rank}.engine", facts)
        if rank == 0:
            saved = {"pretrained_config": model.config.fields, "build_config": _build_config(args, model.config)}
            (output / "config.json").write_text(json.dumps({"version": "stand-in", **saved}))
            Path(args.output_timing_cache).write_bytes(b"timings")
        print(f"[TRT-LLM] [I] Engine serialized for rank {rank}")


def _check_int8_plugin(model):
    """Of the two weight-only plugins the builder turns on only one, and that for INT4 comes first."""
    layers = model.config.quantization.quantized_layers.values() if model.config.quantization else ()
    algorithms = {layer.quant_algo for layer in layers}
    default_net().plugin_config = plugins = SimpleNamespace(weight_only_quant_matmul_plugin=None)
    model.prepare_inputs()
    assert plugins.weight_only_quant_matmul_plugin or not algorithms >= {"W8A16", "W4A16_GPTQ"}


def _check_gate_up_fusion(model):
    """It tells a float FFN from an FP8 one only by exact names and prefixes, and gives both matrices one scale."""
    patterns = model.config.fields["quantization"].get("exclude_modules", ())
    for name in (
        name for name in model.weights if model.config.algorithm == "FP8" and name.endswith("mlp.gate.weight")
    ):
        gate, fc = name.removesuffix(".weight"), name.removesuffix("gate.weight") + "fc"
        if model.weights[name].element_size() > 1:
            assert any(fc == pattern or (pattern[-1] == "*" and fc.startswith(pattern[:-1])) for pattern in patterns)
        else:
            for scale in ("weights_scaling_factor", "activation_scaling_factor"):
                assert model.weights[f"{gate}.{scale}"] == model.weights[f"{fc}.{scale}"], "it would round twice"


def _build_config(args, config):
    built, given = copy.deepcopy(API["build_config"]), vars(args)
    plugins = built["plugin_config"]
    built |= {name: given[name] for name in built.keys() & given.keys()}
    for name in plugins.keys() & given.keys() - {"paged_kv_cache"}:
        off = False if isinstance(plugins[name], bool) else None
        plugins[name] = {"enable": True, "disable": off}.get(given[name], given[name])
    built["max_num_tokens"] = max(
        min(args.max_num_tokens, args.max_batch_size * args.max_seq_len), args.tokens_per_block
    )
    if config.mapping.tp_size == 1 or config.architecture not in ("LlamaForCausalLM", "Gemma2ForCausalLM"):
        plugins["reduce_fusion"] = False
    plugins["use_paged_context_fmha"] &= plugins["context_fmha"]
    if config.algorithm == "W8A16":
        plugins["weight_only_quant_matmul_plugin"] = config.fields["dtype"]
    return built
