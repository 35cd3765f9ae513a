import json
from pathlib import Path

API = json.loads((Path(__file__).parent / "api.json").read_text())


def check_names(given, known, owner):
    if unknown := set(given) - set(known):
        raise TypeError(f"{owner} got unknown names: {sorted(unknown)}")
