"""Where trtkit keeps what it can make again."""

import os
from pathlib import Path


def home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "trtkit"
    return Path(os.environ.get("TRTKIT_HOME") or default).expanduser().resolve()
