"""An engine of format 1, which every later release must open. Never build it again: add one of the new format.

It is a random Qwen2-MoE with its experts in INT8. Its logits came from float32 transformers with the same weights.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash

from support.cpu_steps import relative_error
from trtkit import LLM
from trtkit.errors import TrtkitError
from trtkit.storage import checksums
from trtkit.storage.engine_folder import WEIGHTS_FILE

STORED = Path(__file__).parents[1] / "data/engine_format_1"
TOKENS = list(range(3, 43))


@pytest.fixture
def engine(tmp_path):
    return shutil.copytree(STORED, tmp_path / "engine")


def test_a_stored_engine_gives_its_stored_logits():
    with LLM(STORED, device="cpu") as llm:
        assert relative_error(llm.logits(TOKENS), np.load(STORED.with_suffix(".npy"))) < 5e-4


def test_the_checksum_is_the_documented_one_however_the_file_is_read(tmp_path, monkeypatch):
    piece = 4 * 2**20
    data = np.random.default_rng(0).bytes(9 * piece + 5)
    (tmp_path / "file").write_bytes(data)
    digests = b"".join(xxhash.xxh3_128_digest(data[at : at + piece]) for at in range(0, len(data), piece))
    monkeypatch.setattr(checksums, "_SPAN", 2 * piece)

    finish = checksums.start_reading(tmp_path / "file", memoryview(copy := bytearray(len(data))), "xxh3")

    assert finish() == checksums.binary_checksum(tmp_path / "file") == hashlib.sha256(digests).hexdigest()
    assert copy == data


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data.replace(b'"BF16"', b'"F16" '),
        lambda data: data[:-5000] + bytes(5000),
        lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:],
        lambda data: data[:8192] + data[12288:16384] + data[8192:12288] + data[16384:],
    ],
)
def test_damaged_weights_are_refused(damage, engine):
    file = engine / WEIGHTS_FILE
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(TrtkitError, match=WEIGHTS_FILE):
        LLM(engine, device="cpu")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields["spec"].update(vocab_size=10**6), "has changed"),
        (lambda fields: fields["spec"].update(layers="two"), "has changed"),
        (lambda fields: fields["details"].pop("limits"), "damaged"),
        (lambda fields: fields["details"]["limits"].update(max_seq_len=10**6), "positions"),
        (lambda fields: fields["details"]["limits"].update(max_num_tokens=-1), "max_num_tokens"),
        (lambda fields: fields["details"].update(backend="future"), "future engine"),
        (lambda fields: fields.update(format_version=99), "format 99"),
    ],
)
def test_a_damaged_or_later_manifest_is_refused(edit, message, engine):
    fields = json.loads((engine / "trtkit.json").read_text())
    edit(fields)
    (engine / "trtkit.json").write_text(json.dumps(fields))
    with pytest.raises(TrtkitError, match=message):
        LLM(engine, device="cpu")
