"""The inputs of a request to Triton Inference Server, as a prompt and its sampling settings."""

from __future__ import annotations

import json
import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from trtkit.errors import TrtkitError
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.text.prompts import Prompt
from trtkit.serve.service import check_stops

_SAME_NAME = ("max_tokens", "min_tokens", "repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos")
_GUIDE_INPUTS = ("guided_decoding_guide_type", "guided_decoding_guide")
_NO_SEED = 2**64 - 1  # what -1 becomes in a UINT64


class Inputs(NamedTuple):
    prompt: Prompt
    params: SamplingParams
    streams: bool
    cache_salt: str | None


def read_inputs(tensors: Mapping[str, list[Any]], parameters: Collection[str]) -> Inputs:
    """Over HTTP, `parameters` are the keys that name no input."""
    single = {name: values[0] for name, values in tensors.items() if values}
    if unknown := [name for name in parameters if name not in tensors and not name.startswith("triton_")]:
        raise TrtkitError(f"{min(unknown):.100} is not an input of this model. Leave it out.")
    if any(tensors.get("bad_words", ())):
        raise TrtkitError("bad_words is not supported. Leave it out.")
    if single.get("beam_width", 1) != 1:
        raise TrtkitError("Beam search is not supported. Leave out beam_width.")

    check_stops(len(tensors.get("stop_words", ())))

    # As in NVIDIA's ensemble, a request is greedy unless it asks for chance, and a filter of 0 leaves it to the other.
    filters = {name: single[name] for name in ("top_k", "top_p") if single.get(name)}
    if single.get("top_p") == 0 and not filters:
        filters["top_p"] = 0
    params = SamplingParams(
        # What overflows FP32 arrives as infinity.
        temperature=min(single.get("temperature", float(bool(filters) or "seed" in single)), sys.float_info.max),
        seed=None if single.get("seed") == _NO_SEED else single.get("seed"),
        stop=[_text(word, "stop_words") for word in tensors.get("stop_words", ()) if word],
        stop_token_ids=tensors.get("end_id", ()),
        **filters,
        **_guide(*(_text(single.get(name, b""), name) for name in _GUIDE_INPUTS)),
        **{name: single[name] for name in _SAME_NAME if name in single},
    )
    prompt = {
        "prompt": _text(single["text_input"], "text_input"),
        "add_special_tokens": single.get("add_special_tokens"),
        "lora": _text(single.get("lora_name", b""), "lora_name") or None,
    }
    salt = _text(single.get("cache_salt", b""), "cache_salt") or None
    return Inputs(prompt, params, single.get("stream", False), salt)


def _guide(kind: str, guide: str) -> dict[str, Any]:
    """From NVIDIA's spelling to the field of `SamplingParams`."""
    match kind, bool(guide):
        case "", False:
            return {}
        case "json", False:
            return {"json_schema": {"type": "object"}}
        case "regex", True:
            return {"regex": guide}
        case "json_schema", True:
            try:
                return {"json_schema": {**json.loads(guide)}}
            except (ValueError, TypeError, RecursionError) as error:
                raise TrtkitError(f"guided_decoding_guide is not a JSON object: {error}.") from None
    raise TrtkitError(
        "guided_decoding_guide_type must be json, without a guided_decoding_guide, or json_schema or regex, with one."
    )


def _text(data: bytes, name: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise TrtkitError(f"{name} is not valid UTF-8.") from None
