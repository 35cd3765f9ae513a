
import numpy as np
import pytest

from support.cpu_steps import decoder_for, relative_error, run_sequences
from support.plain_ops import plain_logits
from support.specs import SPECS, random_weights

# The KV cache and the inputs of INT8 products are rounded to 16 bits.
TOLERANCE = 5e-4
FORMATS = {
    "bfloat16": {},
    "float16": {"float_format": "float16"},
    "float32": {"float_format": "float32"},
    "int8": {"code_format": "int8", "roles": ("ffn", "attention", "head")},
    "fp8": {"code_format": "fp8", "roles": ("ffn", "attention", "head")},
    "int8_ffn": {"code_format": "int8"},
}


def random_sequences(spec, lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(spec.vocab_size, size=length).tolist() for length in lengths]


def check(spec, weights, lengths, chunks, threads=2):
    sequences = random_sequences(spec, lengths)
    decoder = decoder_for(spec, weights, threads)
    for tokens, logits in zip(sequences, run_sequences(decoder, sequences, chunks), strict=True):
        assert relative_error(logits, plain_logits(spec, weights, tokens)) < TOLERANCE


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("weight_format", FORMATS)
def test_matches_plain_ops(name, weight_format):
    spec = SPECS[name]
    check(spec, random_weights(spec, **FORMATS[weight_format]), lengths=[83, 1, 40, 7], chunks=[37, 1, 1, 5, 70])
