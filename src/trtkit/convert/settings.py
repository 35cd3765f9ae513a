"""Refuses a config.json that sets something which transformers would heed, and which no family has read."""

from __future__ import annotations

import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from trtkit.home import home
from trtkit.model.families import Description
from trtkit.storage.checksums import json_checksum

# What matters only to training, to generating, to other heads, or to the choice of a kernel.
HARMLESS = frozenset({
    "_name_or_path", "architectures", "auto_map", "dtype", "model_type", "torch_dtype", "transformers_version",
    "bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "tokenizer_class",
    "attention_dropout", "attn_pdrop", "embd_pdrop", "hidden_dropout", "initializer_range", "resid_pdrop",
    "aux_loss_alpha", "router_aux_loss_coef", "router_jitter_noise", "seq_aux",
    "output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "use_cache",
    "finetuning_task", "id2label", "label2id", "prefix", "problem_type", "task_specific_params",
    "summary_activation", "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj",
    "chunk_size_feed_forward", "pretraining_tp", "reorder_and_upcast_attn",
    # What transformers 4 gives every config, for generating or for encoders.
    "bad_words_ids", "begin_suppress_tokens", "diversity_penalty", "do_sample", "early_stopping",
    "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "forced_bos_token_id", "forced_eos_token_id",
    "length_penalty", "max_length", "min_length", "no_repeat_ngram_size", "num_beam_groups", "num_beams",
    "num_return_sequences", "output_scores", "remove_invalid_values", "repetition_penalty", "return_dict_in_generate",
    "suppress_tokens", "temperature", "top_k", "top_p", "typical_p",
    "cross_attention_hidden_size", "is_decoder", "is_encoder_decoder", "tf_legacy_loss", "tie_encoder_decoder",
    "torchscript", "use_bfloat16",
})  # fmt: skip


def check_settings(description: Description) -> None:
    """A key that transformers' own class does not know changes nothing there, and so nothing here.

    That class is asked, since a later release may give a family a setting that is not known here.
    """
    family, config, _ = description
    unread = [key for key in config.fields if key not in config.read | HARMLESS | family.inert]
    # Importing the class takes seconds, and most extra keys do not so much as occur in its source.
    code = _code_of_config_class(family.model_type) if unread else ""
    if set(re.findall(r"\w+", code)).isdisjoint(unread):
        return
    # Every start asks whether the model has a family, so only the first pays for the import.
    passed = home() / "checked-configs" / json_checksum([config.fields, sorted(unread), code])[:32]
    if passed.exists():
        return
    from transformers import CONFIG_MAPPING

    theirs = CONFIG_MAPPING[family.model_type]
    defaults = theirs().to_dict()
    for key in unread:
        if key in theirs.attribute_map:  # another name for a setting, which would overrule it
            usual = theirs.attribute_map[key]
            config.require({key: config.get(usual, defaults.get(usual))})
        elif key in defaults:
            config.require({key: defaults[key]})
    with suppress(OSError):
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _code_of_config_class(model_type: str) -> str:
    """Empty where transformers lacks the family."""
    package = find_spec("transformers")
    assert package and package.origin
    root, module = Path(package.origin).parent, model_type.removesuffix("_text")
    own = root / "models" / module / f"configuration_{module}.py"
    files = (own, root / "configuration_utils.py") if own.exists() else ()
    return "\n".join(file.read_text(encoding="utf-8") for file in files)
