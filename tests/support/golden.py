"""The tiny models for which TensorRT-LLM's own checkpoints are known."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

_FILES = sorted((Path(__file__).parents[1] / "convert/golden").glob("*.json"))
GOLDEN = {path.stem: json.loads(path.read_text()) for path in _FILES}


def golden_values(name, shape):
    index = np.arange(np.prod(shape), dtype=np.uint64)
    mixed = (index * index + 40503 * index + zlib.crc32(name.encode())) * 2654435761 % 2**32
    return (((mixed >> 24).astype(np.float32) - 128) / 1024).astype(np.float16).reshape(shape)


def save_golden_model(family, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(GOLDEN[family]["hf_config"]))
    tensors = {name: golden_values(name, shape) for name, shape in GOLDEN[family]["hf_tensors"].items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
