"""Runs a repository on Triton Inference Server without Docker, from the build that NVIDIA's PyTriton wheel carries."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from filelock import FileLock

from trtkit.build.backends import backend_of
from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.progress import note, progress
from trtkit.serve.limits import DEFAULT_GRPC_PORT, DEFAULT_HOST, DEFAULT_HTTP_PORT, DEFAULT_METRICS_PORT
from trtkit.serve.triton.repository import engines_in, is_repository

# This build of Triton (2.51) crashes on the arrays of NumPy 2, which is why it gets an environment of its own.
_PACKAGES = ("nvidia-pytriton==0.7.0", "numpy==1.26.4")
_PYTHON = sysconfig.get_python_version()
# Triton's Python ignores PYTHONPATH. This line, in a .pth file, lends it all that the caller can import but NumPy.
_BORROW = "import os, sys; sys.path += filter(None, os.environ.get('TRTKIT_BORROWED_PATH', '').split(os.pathsep))\n"


def run_triton(
    repository: str | Path,
    *,
    host: str = DEFAULT_HOST,
    http_port: int = DEFAULT_HTTP_PORT,
    grpc_port: int = DEFAULT_GRPC_PORT,
    metrics_port: int = DEFAULT_METRICS_PORT,
    flags: Sequence[str] = (),
) -> NoReturn:
    """Replaces this process with the server, which is installed under TRTKIT_HOME on first use."""
    folder = Path(repository).expanduser().resolve()
    if not is_repository(folder):
        raise TrtkitError(f"{folder} is not a model repository. Make one with: trtkit export triton MODEL -o DIR")
    if any(backend_of(engine).triton_backend != "python" for engine in engines_in(folder).values()):
        raise TrtkitError(f"{folder} needs the tensorrtllm backend, which only NVIDIA's container has.")
    words, variables = server_command(folder, host, {"http": http_port, "grpc": grpc_port, "metrics": metrics_port})
    note(f"Starting Triton on {host}: HTTP at port {http_port}, gRPC at {grpc_port}, metrics at {metrics_port}.")
    os.execve(words[0], [*words, *flags], variables)


def server_command(repository: Path, host: str, ports: dict[str, int]) -> tuple[list[str], dict[str, str]]:
    """Its words and its environment."""
    libpython = _libpython_folder()
    environment = _installed()
    words = [
        str(_packages(environment) / "pytriton/tritonserver/bin/tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={environment / 'backends'}",
        "--disable-auto-complete-config",
        "--allow-sagemaker=false",
        "--allow-vertex-ai=false",
        "--allow-gpu-metrics=false",
    ]
    for service, port in ports.items():
        words += [f"--{service}-address={host}", f"--{service}-port={port}"]
    libraries = (_packages(environment) / "nvidia_pytriton.libs", libpython, os.environ.get("LD_LIBRARY_PATH"))
    return words, dict(
        os.environ,
        PATH=_search_path(environment / "bin", os.environ.get("PATH")),
        LD_LIBRARY_PATH=_search_path(*libraries),
        TRTKIT_BORROWED_PATH=_search_path(*sys.path),
        AWS_EC2_METADATA_DISABLED="true",  # or its S3 client would look for credentials on the network
    )


def _search_path(*folders: str | Path | None) -> str:
    return os.pathsep.join(str(folder) for folder in folders if folder)


def _packages(environment: Path) -> Path:
    return environment / f"lib/python{_PYTHON}/site-packages"


def _libpython_folder() -> Path:
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 13):
        raise TrtkitError("Without Docker, Triton needs Linux on x86-64 and Python 3.10 to 3.12. Use its container.")
    name, folder = f"libpython{_PYTHON}.so.1.0", Path(sysconfig.get_config_var("LIBDIR"))
    for candidate in (folder, folder / (sysconfig.get_config_var("MULTIARCH") or "")):
        if (candidate / name).exists():
            return candidate
    raise TrtkitError(
        f"Triton needs {name}, which is not in {folder}. On Debian or Ubuntu, install libpython{_PYTHON}."
    )


def _installed() -> Path:
    key = hashlib.sha256(repr((_PACKAGES, sys.base_prefix, _PYTHON)).encode()).hexdigest()[:12]
    environment = home() / "triton" / key
    environment.parent.mkdir(parents=True, exist_ok=True)
    _mark_in_use(environment)
    with FileLock(environment.with_suffix(".lock")):
        if not (borrow := _packages(environment) / "trtkit.pth").exists():
            with progress("Installing the Triton server, once"):
                _install(environment)
            borrow.write_text(_BORROW, encoding="utf-8")  # last, as it marks the environment as whole
    return environment


def _mark_in_use(environment: Path) -> None:
    """`cache clean` spares what is locked. The server inherits this lock, and holds it until it exits."""
    import fcntl

    (locks := home() / "locks").mkdir(exist_ok=True)
    descriptor = os.open(locks / environment.name, os.O_RDWR | os.O_CREAT, 0o644)
    os.set_inheritable(descriptor, True)
    fcntl.flock(descriptor, fcntl.LOCK_SH)


def _install(environment: Path) -> None:
    pip = [str(environment / "bin/pip"), "install", "--no-deps", "--no-compile", "--only-binary=:all:", *_PACKAGES]
    for words in ([sys.executable, "-m", "venv", "--clear", str(environment)], pip):
        # Isolated, or pip would take a NumPy on PYTHONPATH for its own.
        result = subprocess.run(words, capture_output=True, text=True, env=dict(os.environ, PYTHONPATH=""))
        if result.returncode:
            cause = "\n".join((result.stdout + result.stderr).splitlines()[-4:])
            raise TrtkitError(f"Could not install the Triton server in {environment}:\n{cause}")
    # The wheel has a stub for each version of Python, and leaves it to us to put one beside the backend.
    server = _packages(environment) / "pytriton/tritonserver"
    for part in ("backends/python", f"python_backend_stubs/{_PYTHON}"):
        shutil.copytree(server / part, environment / "backends/python", dirs_exist_ok=True)
