"""A run that ends early leaves the earlier output as it was, and nothing else."""

import errno
import signal
import threading

import pytest

from support.tiny_models import save_tiny_model
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.quantize import quantize
from trtkit.storage.tensorfile import TensorWriter


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("stage", [convert, quantize])
@pytest.mark.parametrize(
    ("event", "error", "message"),
    [(fill_the_disk, TrtkitError, "The disk filled up"), (press_ctrl_c, KeyboardInterrupt, None)],
)
def test_midway(stage, event, error, message, tmp_path, monkeypatch):
    source = save_tiny_model("llama", tmp_path / "model")
    output = convert(source, tmp_path / "out", tp=2)
    before, write = contents(tmp_path), TensorWriter.write

    def eventful_write(writer, name, *arguments):
        if name == "transformer.layers.0.mlp.proj.weight":
            event()
        write(writer, name, *arguments)

    monkeypatch.setattr(TensorWriter, "write", eventful_write)
    with pytest.raises(error, match=message):
        stage(source, output)

    assert contents(tmp_path) == before


@pytest.mark.parametrize("stage", [convert, quantize])
def test_the_source_is_never_the_output(stage, tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    checkpoint = convert(source, tmp_path / "checkpoint")
    before = contents(tmp_path)
    for folder, message in ((source, "did not write"), (checkpoint, "holds the model being read")):
        with pytest.raises(TrtkitError, match=message):
            stage(folder, folder)
    assert contents(tmp_path) == before
