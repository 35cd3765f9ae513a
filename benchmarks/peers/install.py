"""Installs each peer in an environment of its own, and makes its files for a model. What is finished is reused."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from random_models import SHAPES, SLICES, write_random_model

from trtkit.cache import engine_for
from trtkit.progress import note
from trtkit.storage.source import locate

LLAMA_CPP_PYTHON = "0.3.38"  # its source package holds llama.cpp, and bindings that match
PACKAGES = {
    "llama.cpp": ["diskcache", "sentencepiece"],
    "OpenVINO": ["openvino-genai==2026.4.1.0", "optimum-intel==2.4.0", "nncf"],
    "CTranslate2": ["ctranslate2==4.9.5"],
}
CONVERT = """
import importlib, pathlib, sys, types
module, source, quant, folder = sys.argv[1:]
importlib.import_module(module).convert(types.SimpleNamespace(source=source, quant=quant), pathlib.Path(folder))
"""


@dataclass(frozen=True)
class Model:
    label: str
    source: Path  # a Hugging Face folder
    engine: Path  # trtkit's engine of it
    quant: str | None  # None keeps the source's own format

    @classmethod
    def made(cls, folder, name, quant, layers):
        label = f"{Path(name).name}-{quant}-{layers}"
        if name in SHAPES | SLICES:
            source = folder / "random" / name
            with once(source) as missing:
                if missing:
                    source.rmdir()
                    write_random_model(source, name)
            name = source
        engine = engine_for(name, quant=quant, layers=None if quant in ("none", None) else layers, backend="native")
        return cls(label, locate(name).folder, engine, quant)


class Installation:
    def __init__(self, folder, name):
        self.name, self.folder = name, folder / name.lower()
        self.module = "peers.engines." + name.lower().replace(".", "_")
        self.python = self.folder / "env/bin/python" if name in PACKAGES else sys.executable
        self.bindings = self.folder / "build" / f"llama_cpp_python-{LLAMA_CPP_PYTHON}"

    def environment(self):
        sources = self.bindings / "vendor/llama.cpp"
        paths = [Path(__file__).resolve().parents[1], self.bindings, sources, sources / "gguf-py"]
        paths.append(os.environ.get("PYTHONPATH"))
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "LLAMA_CPP_LIB_PATH": str(self.folder / "build/bin"),
            "GGML_NO_BACKTRACE": "1",  # which would bury the reason for a failure
            "CI": "true",  # OpenVINO's tools then send no telemetry
        }

    def files_of(self, model):
        owner = self.folder.with_name("llama.cpp") if self.name == "ik_llama.cpp" else self.folder
        return owner / "models" / model.label

    def prepare(self, model):
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.name == "ik_llama.cpp":
            Installation(self.folder.parent, "llama.cpp").prepare(model)
        elif self.name in PACKAGES:
            self._set_up()
            self._once(self.files_of(model), lambda folder: self._convert(model, folder))

    def built_libraries(self):
        """The folder of llama.cpp's."""
        self._set_up()
        return self.folder / "build/bin"

    def _set_up(self):
        self._once(self.folder / "env", self._install)
        if self.name == "llama.cpp":
            self._once(self.folder / "build", self._compile)

    def _once(self, folder, step):
        with once(folder) as missing:
            if missing:
                step(folder)

    def _install(self, folder):
        """The environment sees this one's packages behind its own, so that torch is not installed again."""
        venv.create(folder)
        packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (packages / "parent.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        pip = [self.python, "-m", "pip"]
        self._run(*pip, "install", "--no-compile", f"torch=={version('torch')}", *PACKAGES[self.name])
        self._run(*pip, "uninstall", "--yes", "torchvision")  # unused, and it fails to import beside a CPU torch

    def _compile(self, folder):
        only_source = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={LLAMA_CPP_PYTHON}"]
        self._run(self.python, "-m", "pip", "download", *only_source, "--dest", folder)
        shutil.unpack_archive(f"{self.bindings}.tar.gz", folder)
        unwanted = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")]
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON", *unwanted]
        self._run("cmake", "-S", self.bindings / "vendor/llama.cpp", "-B", folder, *options)
        self._run("cmake", "--build", folder, "--target", "llama", "--parallel", os.cpu_count())

    def _convert(self, model, folder):
        self._run(self.python, "-c", CONVERT, self.module, model.source, model.quant, folder)

    def _run(self, *command):
        log = self.folder / "install.log"
        with log.open("a") as output:
            if subprocess.run(map(str, command), env=self.environment(), stdout=output, stderr=output).returncode:
                sys.exit(f"Setting up {self.name} failed. The reason is at the end of {log}.")


@contextmanager
def once(folder):
    """Yields whether the folder has yet to be filled. One that was left unfinished is emptied first."""
    done = folder.with_name(f"{folder.name}.done")
    missing = not done.exists()
    if missing:
        note(f"Making {folder} ...")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    yield missing
    done.touch()
