"""Tiny models that other tools quantized, each beside what that tool makes of its own file."""

import json
import shutil
from pathlib import Path

import numpy as np

from trtkit.convert.importers import read_quantization
from trtkit.convert.source_tensors import open_tensors
from trtkit.storage.source import weight_files

FOLDER = Path(__file__).parents[1] / "data" / "quantized"
TOKENS = [(7 * i * i + 3 * i + 5) % 32 for i in range(12)]


def copy_source(name, tmp_path):
    return Path(shutil.copytree(FOLDER / name, tmp_path / name))


def expected(name):
    """`logits` for TOKENS, and by its name each dequantized matrix times `probe`."""
    return dict(np.load(FOLDER / name / "expected.npz"))


def probe(columns):
    return np.cos(np.arange(columns))


def folded(folder):
    quantization = read_quantization(json.loads((folder / "config.json").read_text()), folder, folder.name)
    return quantization.fold({tensor.name: tensor for tensor in open_tensors(weight_files(folder)).values()})


def edit_quantization(folder, change):
    """Calls `change` on each copy of the quantization config."""
    for file, key in (
        ("config.json", "quantization_config"),
        ("hf_quant_config.json", "quantization"),
        ("quantize_config.json", None),
    ):
        if (path := folder / file).exists():
            config = json.loads(path.read_text())
            change(config[key] if key else config)
            path.write_text(json.dumps(config))
