"""Lets a model write text to calibrate or measure on. That takes an engine, and so all its weights at once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.measure.ablation import has_native_engine, native_engine
from trtkit.measure.corpus import model_tokenizer
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.device import choose_device
from trtkit.runtime.loading import open_folder
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.runtime.transformers.loading import open_transformers_engine
from trtkit.storage.engine_folder import EngineFolder, choose_limits


@contextmanager
def text_writer(
    model: Model,
    scratch: Path,
    max_batch_size: int,
    max_length: int,
    native: EngineFolder | None = None,
    device: str = "auto",
    remedy: str = "write its own text here, so give some with --text, which is read a layer at a time",
) -> Iterator[tuple[BaseEngine, Tokenizer | None]]:
    """The first arguments of `own_windows`. `native` is the model's engine, if it has one already."""
    max_batch_size = min(max_batch_size, choose_limits(model.manifest.spec).max_batch_size)
    device = choose_device(device)
    if has_native_engine(model, device):
        folder = (native or native_engine(model, scratch / "writer")).folder
        with open_folder(folder, max_batch_size=max_batch_size, device=device) as loaded:
            yield loaded.engine, loaded.tokenizer
        return
    limits = choose_limits(model.manifest.spec, max_batch_size, max_length)
    try:
        engine = open_transformers_engine(model, limits, device)
    except TrtkitError as error:
        raise TrtkitError(f"{model.manifest.source} cannot {remedy}. {error}") from error
    with closing(engine):
        yield engine, model_tokenizer(model, scratch)
