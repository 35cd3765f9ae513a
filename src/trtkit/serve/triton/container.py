"""How a repository is started in NVIDIA's container, and what that container lacks."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement

from trtkit.build.backends import backend_of
from trtkit.errors import TrtkitError
from trtkit.machine import TRTLLM_RELEASE
from trtkit.serve.limits import DEFAULT_GRPC_PORT, DEFAULT_HTTP_PORT, DEFAULT_METRICS_PORT
from trtkit.serve.triton.configs import MOUNT
from trtkit.serve.triton.contract import BACKEND_MODEL
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.placement import stored_layout

_IMAGE = "nvcr.io/nvidia/tritonserver:26.05"  # whose TensorRT-LLM is TRTLLM_RELEASE
_NATIVE_IMAGE = "trtkit-triton"  # what the Dockerfile is built as
_ONLY_FOR_CONVERTING = ("nvidia-modelopt", "transformers")
_PORTS = (DEFAULT_HTTP_PORT, DEFAULT_GRPC_PORT, DEFAULT_METRICS_PORT)


def needs_own_image(stored: EngineFolder) -> bool:
    """The image with TensorRT-LLM already has all that its backends import."""
    return not backend_of(stored).runs_on_trtllm


def has_backend_model(stored: EngineFolder) -> bool:
    """Whether a second model, on NVIDIA's `tensorrtllm` backend, runs the engine."""
    return backend_of(stored).triton_backend == "tensorrtllm"


def default_image(stored: EngineFolder) -> str:
    if needs_own_image(stored):
        return f"{_IMAGE}-py3"
    if (built := stored.manifest.details.get("target", {}).get("TensorRT-LLM", TRTLLM_RELEASE)) != TRTLLM_RELEASE:
        raise TrtkitError(
            f"The engine was built by TensorRT-LLM {built}, and the default image has {TRTLLM_RELEASE}, which could "
            f"not load it. Give --image a Triton image that has {built}."
        )
    return f"{_IMAGE}-trtllm-python-py3"


def image_of(dockerfile: Path) -> str | None:
    """The image that a repository's models are built on so far."""
    found = dockerfile.is_file() and re.search(r"^FROM (\S+)", dockerfile.read_text("utf-8", "replace"), re.MULTILINE)
    return found[1] if found else None


def dockerfile(image: str, engines: Sequence[EngineFolder]) -> str:
    wanted = [
        f"{requirement.name}{requirement.specifier}"
        for requirement in map(Requirement, requires("trtkit") or ())
        if requirement.name not in _ONLY_FOR_CONVERTING and not requirement.marker
    ]
    wanted += sorted({package for engine in engines for package in backend_of(engine).requirements(engine)})
    return (
        "# Triton, with the libraries that trtkit's kernels need. trtkit itself is in the repository.\n"
        f"FROM {image}\n"
        f"RUN {json.dumps(['pip', 'install', '--no-cache-dir', *wanted])}\n"
    )


def start_commands(folder: Path, stored: EngineFolder, image: str, uses_gpu: bool) -> list[str]:
    commands = []
    if needs_own_image(stored):
        # From the standard input, so that the weights are not sent as the build's context.
        commands.append(f"docker build -t {_NATIVE_IMAGE} - < {shlex.quote(str(folder / 'Dockerfile'))}")
        image = _NATIVE_IMAGE
    words = ["docker", "run", "--rm", *(["--gpus", "all"] if uses_gpu else []), "--shm-size=2g", "--ulimit=memlock=-1"]
    for port in _PORTS:
        words += ["-p", f"127.0.0.1:{port}:{port}"]
    return [*commands, shlex.join([*words, "-v", f"{folder}:{MOUNT}:ro", image, *_server_words(stored)])]


def trial_request(name: str) -> str:
    body = json.dumps({"text_input": "The capital of France is", "max_tokens": 16})
    return shlex.join(["curl", f"http://127.0.0.1:{_PORTS[0]}/v2/models/{name}/generate", "-d", body])


def _server_words(stored: EngineFolder) -> list[str]:
    server = ["tritonserver", f"--model-repository={MOUNT}", "--disable-auto-complete-config"]
    if not has_backend_model(stored):
        return server  # TensorRT-LLM's PyTorch backend starts its own ranks
    # A call to the backend holds one of these threads until its first token, and one must be left to cancel with.
    leader = [*server, f"--backend-config=python,thread-pool-size={stored.limits.max_batch_size + 1}"]
    ranks = stored_layout(stored.manifest.details, stored.folder).ranks
    if ranks == 1:
        return leader
    follower = [*server, "--model-control-mode=explicit", f"--load-model={BACKEND_MODEL}"]
    return [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        "1",
        *leader,
        ":",
        "-n",
        str(ranks - 1),
        *follower,
    ]
