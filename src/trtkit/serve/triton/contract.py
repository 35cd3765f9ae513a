"""The names that a repository's configs, its files and its Python model agree on."""

from __future__ import annotations

from typing import NamedTuple

BACKEND_MODEL = "tensorrt_llm"  # the model that NVIDIA's backend runs
VERSION = "1"
ENGINE = "engine"  # a folder inside the version of the model that runs it
LORAS = "loras"  # beside it, with a numbered folder for each adapter


class Tensor(NamedTuple):
    type: str  # Triton's name for it, without TYPE_
    dims: tuple[int, ...] = (1,)  # without the batch axis
    required: bool = False
    ragged: bool = False  # its length may differ among the requests of a batch


# Those of NVIDIA's ensemble, and `ignore_eos`, `add_special_tokens`, `cache_salt` and `lora_name`.
FRONT_INPUTS = {
    "text_input": Tensor("STRING", required=True),
    "max_tokens": Tensor("INT32", required=True),
    "min_tokens": Tensor("INT32"),
    "stream": Tensor("BOOL"),
    "temperature": Tensor("FP32"),
    "top_k": Tensor("INT32"),
    "top_p": Tensor("FP32"),
    "seed": Tensor("UINT64"),
    "repetition_penalty": Tensor("FP32"),
    "presence_penalty": Tensor("FP32"),
    "frequency_penalty": Tensor("FP32"),
    "stop_words": Tensor("STRING", (-1,)),
    "guided_decoding_guide_type": Tensor("STRING", ragged=True),
    "guided_decoding_guide": Tensor("STRING", ragged=True),
    "ignore_eos": Tensor("BOOL"),
    "add_special_tokens": Tensor("BOOL"),
    "cache_salt": Tensor("STRING"),
    "lora_name": Tensor("STRING"),
    # The clients in NVIDIA's guides send these.
    "end_id": Tensor("INT32"),
    "pad_id": Tensor("INT32"),
    "bad_words": Tensor("STRING", (-1,)),
    "beam_width": Tensor("INT32"),
}
FRONT_OUTPUTS = {"text_output": Tensor("STRING", (-1,)), "finish_reason": Tensor("STRING", (-1,))}

BACKEND_INPUTS = {
    "input_ids": Tensor("INT32", (-1,)),
    "input_lengths": Tensor("INT32", required=True),
    "request_output_len": Tensor("INT32", required=True),
    "end_id": Tensor("INT32"),
    "pad_id": Tensor("INT32"),
    "stop_words_list": Tensor("INT32", (2, -1)),
    "temperature": Tensor("FP32"),
    "runtime_top_k": Tensor("INT32"),
    "runtime_top_p": Tensor("FP32"),
    "repetition_penalty": Tensor("FP32"),
    "seed": Tensor("UINT64"),
    "streaming": Tensor("BOOL"),
    "stop": Tensor("BOOL"),
}
BACKEND_OUTPUTS = {"output_ids": Tensor("INT32", (-1, -1)), "sequence_length": Tensor("INT32", (-1,))}
