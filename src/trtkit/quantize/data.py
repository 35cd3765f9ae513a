"""The text that tuning learns from, and the text that judges the result."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.measure.corpus import Windows, model_file_windows, own_windows
from trtkit.quantize import calibration
from trtkit.runtime.loading import open_folder
from trtkit.storage.engine_folder import EngineFolder, choose_limits

HELD_OUT_WINDOWS = 8
_SPREAD = 32  # windows of the file for each one that is held out


def file_texts(model: Model, path: Path, scratch: Path) -> tuple[Windows, Windows]:
    """The calibration windows, from the start of the file, and the held-out ones.

    Those are spread over the rest: what directly follows is on the same subject, and would understate the KL.
    """
    length, longer = calibration.window_length(model), _held_out_length(model)
    windows = model_file_windows(model, path, scratch, calibration.WINDOWS * 5 // 4, length, special_tokens=True)
    if len(windows) < 2:
        raise TrtkitError(f"{path} is too short to tune on: it needs {2 * length} tokens, or better 50,000.")
    seen = len(windows) * 4 // 5
    first = -(-seen * length // longer)
    pool = model_file_windows(model, path, scratch, first + HELD_OUT_WINDOWS * _SPREAD, longer, special_tokens=True)
    unseen = pool[first:] or windows[seen:]
    return windows[:seen], unseen[:: -max(len(unseen) // HELD_OUT_WINDOWS, 1)][:HELD_OUT_WINDOWS]


def own_texts(model: Model, unquantized: EngineFolder) -> tuple[Windows, Windows]:
    with open_folder(unquantized.folder, max_batch_size=calibration.WINDOWS) as loaded:
        windows = partial(own_windows, loaded.engine, loaded.tokenizer)
        return (
            windows(calibration.WINDOWS, calibration.window_length(model)),
            windows(HELD_OUT_WINDOWS, _held_out_length(model), seed=calibration.WINDOWS),
        )


def _held_out_length(model: Model) -> int:
    """As long as a report's windows, since KL grows with the position."""
    return min(2 * calibration.WINDOW_LENGTH, choose_limits(model.manifest.spec).max_seq_len)
