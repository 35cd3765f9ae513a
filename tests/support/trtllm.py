"""Puts the stand-in for TensorRT-LLM, and a GPU, on this machine for the length of a test."""

import os
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

from trtkit import machine
from trtkit.build.trtllm import writer as engine

TESTS = Path(__file__).parents[1]


class StandIn:
    """Starts on one H100, as TensorRT-LLM 1.2.1, though its facts are those of 1.3.0rc3, the nearest with a source.

    Builds run in this process, which spares an import of torch each.
    """

    def __init__(self, folder, monkeypatch):
        self._folder, self._monkeypatch, self._own_run = folder, monkeypatch, engine._run
        shutil.copytree(TESTS / "support/stand_in", folder)
        self.set_version("1.2.1")
        self.set_gpus()
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [folder, TESTS, TESTS.parent / "src"])))
        monkeypatch.setattr(engine, "_run", self._run)
        for name in ("TRTLLM_NO_USAGE_STATS", "TRTLLM_LLAMA_EAGER_FUSION_DISABLED"):
            monkeypatch.setenv(name, "")  # so that what the test sets is undone
            monkeypatch.delenv(name)

    @property
    def llm(self):
        """The one that was opened last."""
        return sys.modules["tensorrt_llm.llmapi"].OPENED[-1]

    def set_version(self, version, *requirements):
        metadata = self._folder / "tensorrt_llm-0.dist-info/METADATA"
        metadata.parent.mkdir(exist_ok=True)
        lines = ["Name: tensorrt_llm", f"Version: {version}", *(f"Requires-Dist: {x}" for x in requirements)]
        metadata.write_text("\n".join(lines))

    def set_gpus(self, name="NVIDIA H100", sm=90, count=1, cuda="13.0"):
        found = machine.Driver(cuda, (machine.Gpu(name, sm, 80 * 2**30),) * count, None if count else machine.NO_GPU)
        self._monkeypatch.setattr(machine, "driver", lambda: found)

    def remove_engine_backend(self):
        (self._folder / "tensorrt_llm/_tensorrt_engine.py").unlink()
        sys.path_importer_cache.pop(str(self._folder / "tensorrt_llm"), None)

    def break_import(self, message):
        (self._folder / "tensorrt_llm/__init__.py").write_text(f"raise ImportError({message!r})")

    def build_in_a_subprocess(self):
        self._monkeypatch.setattr(engine, "_run", self._own_run)

    def trtllm_build(self, words):
        self._monkeypatch.setattr(sys, "argv", ["trtllm-build", *map(str, words)])
        from tensorrt_llm.commands.build import main

        main()

    def forget(self):
        for name in [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]:
            del sys.modules[name]

    def _run(self, words, folder, ranks):
        with (folder / engine.LOG).open("w") as log, redirect_stdout(log):
            self.trtllm_build(words)
        return 0
