"""Writes a model repository that Triton Inference Server starts as it is."""

from __future__ import annotations

import json
import re
import shlex
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

import trtkit
from trtkit import machine
from trtkit.build.backends import backend_of
from trtkit.cache import cached_engine
from trtkit.errors import TrtkitError
from trtkit.progress import progress
from trtkit.runtime.config import EngineConfig
from trtkit.runtime.device import kv_format_for, limits_for
from trtkit.runtime.loading import loras_for
from trtkit.serve.limits import DEFAULT_MAX_QUEUE
from trtkit.serve.triton import container
from trtkit.serve.triton.configs import backend_config, front_config
from trtkit.serve.triton.contract import BACKEND_MODEL, ENGINE, LORAS, VERSION
from trtkit.serve.triton.repository import (
    CONFIG,
    DOCKERFILE,
    check_replaceable,
    engines_in,
    folders_of,
    staged_models,
    turn_to_write,
)
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.manifest import MANIFEST, check_contents, weights_in_words

_ENTRY = '''"""Triton's entry point. Where trtkit is not installed, the copy beside this file is used."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

_bundled = Path(__file__).with_name("trtkit")
if Path(find_spec("trtkit").origin).parent == _bundled:
    # Some modules are imported long after the start, when another export may have replaced this folder.
    _private = TemporaryDirectory(prefix="trtkit-")
    shutil.copytree(_bundled, Path(_private.name, "trtkit"))
    sys.path.insert(0, _private.name)

from trtkit.serve.triton.model import TritonPythonModel  # noqa: E402

__all__ = ["TritonPythonModel"]
'''


@dataclass(frozen=True)
class ExportedRepository:
    folder: Path
    name: str
    backend: str
    recipe: str
    start: list[str]  # shell commands, in order
    start_without_docker: str | None
    request: str


def export_triton(
    model: str | Path,
    output: str | Path,
    *,
    name: str = "ensemble",
    image: str | None = None,
    max_queue: int = DEFAULT_MAX_QUEUE,
    share_prefixes: bool = False,
    **options: Any,
) -> ExportedRepository:
    """Builds an engine first if `model` is not one. `output` may be a repository already, whose other models stay.

    `options` are those of `LLM`, but for `draft` and `logits`. Those that an engine does not fix apply in the server.
    The adapters of `loras` are copied into the repository.
    """
    _check_words(name, image)
    config = EngineConfig(model, **options)
    config.refuse(("draft", "logits"), "export triton")
    folder = Path(output).expanduser().resolve()
    check_replaceable(folder, folders_of(folder, name))
    stored, device = EngineFolder(cached_engine(config)), config.device
    _check_engine(stored, config)
    if config.loras and backend_of(stored).packs_weights:
        device = "cpu"  # only its kernels apply adapters
    lora_folders = {lora: f"{LORAS}/{number}" for number, lora in enumerate(config.adapters, 1)}
    parameters = replace(config, quant=None, layers=None, backend="auto").chosen_options()
    parameters |= {"max_queue": max_queue, "device": device, "share_prefixes": share_prefixes or None}
    parameters["loras"] = json.dumps(lora_folders) if lora_folders else None

    size = sum(file["size"] for file in stored.manifest.files.values())
    lora_size = sum(file.stat().st_size for adapter in config.adapters.values() for file in adapter.files)
    with turn_to_write(folder):
        others = _other_engines(folder, name, stored)
        engines = [stored, *others.values()]
        image = image or (others and container.image_of(folder / DOCKERFILE)) or container.default_image(stored)
        with staged_models(folder, name, source=stored.folder, size=size + lora_size) as staging:
            version = _add_model(staging, front_config(name, parameters))
            (version / "model.py").write_text(_ENTRY, encoding="utf-8")
            shutil.copytree(trtkit.__path__[0], version / "trtkit", ignore=shutil.ignore_patterns("__pycache__"))
            if container.has_backend_model(stored):
                version = _add_model(staging, backend_config(stored, config.kv_cache_tokens))
            elif container.needs_own_image(stored):
                (staging / DOCKERFILE).write_text(container.dockerfile(image, engines), encoding="utf-8")
            _copy_engine(stored, version / ENGINE, size)
            for lora, adapter in config.adapters.items():
                (target := version / lora_folders[lora]).mkdir(parents=True)
                for file in adapter.files:
                    shutil.copyfile(file, target / file.name)

    uses_gpu = _uses_gpu(stored, device) or any(_uses_gpu(others[x], _device_of(folder / x)) for x in others)
    start = container.start_commands(folder, stored, image, uses_gpu)
    local = shlex.join(["trtkit", "triton", str(folder)]) if container.needs_own_image(stored) else None
    recipe = weights_in_words(stored.manifest)
    return ExportedRepository(folder, name, stored.backend, recipe, start, local, container.trial_request(name))


def _other_engines(folder: Path, name: str, stored: EngineFolder) -> dict[str, EngineFolder]:
    """Those that stay in the repository. One server must be able to run them beside the new one."""
    replaced = folders_of(folder, name)
    others = {model: engine for model, engine in engines_in(folder).items() if model not in replaced}
    for model, other in others.items():
        if container.has_backend_model(stored) or container.has_backend_model(other):
            reason = "a TensorRT-LLM engine needs a server of its own"
        elif container.needs_own_image(stored) != container.needs_own_image(other):
            reason = "the two need different images"
        else:
            continue
        raise TrtkitError(
            f"{folder} has {model}, a {other.backend} engine, and {name} is a {stored.backend} engine: {reason}. "
            "Choose another folder."
        )
    return others


def _uses_gpu(stored: EngineFolder, device: str) -> bool:
    devices = backend_of(stored).devices
    if len(devices) == 1:
        return "cuda" in devices
    return device == "cuda" or (device == "auto" and not machine.driver().obstacle)


def _device_of(model: Path) -> str:
    with suppress(OSError, ValueError, text_format.ParseError):  # its config may be the user's own by now
        config = text_format.Parse((model / CONFIG).read_text(encoding="utf-8-sig"), ModelConfig())
        return str(config.parameters["device"].string_value or "auto")
    return "auto"


def _check_words(name: str, image: str | None) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise TrtkitError(f"{name!r} cannot name a Triton model. Use letters, digits, '_', '.' and '-'.")
    if name in (BACKEND_MODEL, MANIFEST, DOCKERFILE):
        raise TrtkitError(f"A repository uses the name {name} for something else. Choose another --name.")
    if image is not None and not re.fullmatch(r"\w[\w./:@-]*", image, re.ASCII):
        raise TrtkitError(f"{image!r} is not the name of a container image.")


def _check_engine(stored: EngineFolder, config: EngineConfig) -> None:
    """Finds now what would otherwise stop the server from starting."""
    if not (stored.folder / "tokenizer.json").exists():
        raise TrtkitError(f"{stored.manifest.source} has no tokenizer, and Triton's clients send text. Add its own.")
    kv_format_for(stored, config.kv_cache)
    limits_for(stored, config.limits)
    for lora in loras_for(stored, config):
        for update in chain.from_iterable(lora.updates.values()):
            update.read()
    check_contents(stored.folder, stored.manifest)


def _add_model(repository: Path, config: ModelConfig) -> Path:
    """Returns the folder of its version."""
    version: Path = repository / config.name / VERSION
    version.mkdir(parents=True)
    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    (version.parent / CONFIG).write_text(text, encoding="utf-8")
    return version


def _copy_engine(stored: EngineFolder, target: Path, size: int) -> None:
    with progress("Copying the engine", size) as advance:
        for name in (*stored.manifest.files, MANIFEST):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            advance(shutil.copyfile(stored.folder / name, target / name).stat().st_size)
