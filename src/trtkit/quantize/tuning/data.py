"""The text that tuning learns from, and the text that judges the result."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.measure.corpus import Windows, own_windows
from trtkit.measure.own_text import text_writer
from trtkit.measure.text_file import model_file_windows
from trtkit.progress import note
from trtkit.quantize import calibration
from trtkit.quantize.tuning.seeds import seed_prompts
from trtkit.storage.engine_folder import choose_limits

WINDOWS = 112
HELD_OUT_WINDOWS = 8
_BATCH_SIZE = 56
_SPREAD = 32  # windows of the file for each one that is held out
_TEMPERATURES = (1.0, 0.85, 1.1)  # the hottest brings rare tokens


class Texts(NamedTuple):
    windows: Windows
    held_out: Windows


def file_texts(model: Model, path: Path, scratch: Path) -> Texts:
    """Up to half of the calibration windows, from the start of the file, and the held-out ones.

    Those are spread over the rest: what directly follows is on the same subject, and would understate the KL.
    """
    length, longer = calibration.window_length(model), _held_out_length(model)
    windows = model_file_windows(model, path, scratch, -(-WINDOWS * 5 // 8), length, special_tokens=True)
    if len(windows) < 2:
        raise TrtkitError(f"{path} is too short to tune on: it needs {2 * length} tokens, or better 50,000.")
    seen = len(windows) * 4 // 5
    first = -(-seen * length // longer)
    pool = model_file_windows(model, path, scratch, first + HELD_OUT_WINDOWS * _SPREAD, longer, special_tokens=True)
    unseen = pool[first:] or windows[seen:]
    return Texts(windows[:seen], unseen[:: -max(len(unseen) // HELD_OUT_WINDOWS, 1)][:HELD_OUT_WINDOWS])


def with_own_text(model: Model, given: Texts | None, scratch: Path) -> Texts:
    """The model writes the rest, as calibration on one kind of text alone rounds worse for every other kind."""
    length, longer = calibration.window_length(model), _held_out_length(model)
    count = WINDOWS - len(given.windows) if given else WINDOWS
    try:
        with text_writer(model, scratch, _BATCH_SIZE, longer) as writer:
            own = own_windows(*writer, count, length, prompts=seed_prompts(), temperatures=_TEMPERATURES)
            if not given:
                return Texts(own, own_windows(*writer, HELD_OUT_WINDOWS, longer, seed=WINDOWS))
    except TrtkitError:
        if not (given and model.tree):
            raise
        note(f"{model.manifest.source} cannot write text of its own here, so --text should be of many kinds.")
        return given
    # Both kinds are spread evenly, as some steps take only the first windows, or compare two halves.
    places = [(index / len(kind), window) for kind in (given.windows, own) for index, window in enumerate(kind)]
    return Texts([window for _, window in sorted(places, key=lambda place: place[0])], given.held_out)


def _held_out_length(model: Model) -> int:
    """As long as a report's windows, since KL grows with the position."""
    return min(2 * calibration.WINDOW_LENGTH, choose_limits(model.manifest.spec).max_seq_len)
