"""Keeps what the self-check found for an engine under TRTKIT_HOME, since it takes dozens of forward passes."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict

import torch
import transformers

from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.progress import progress
from trtkit.runtime.transformers.batching import CacheAbilities
from trtkit.runtime.transformers.model_calls import Convention
from trtkit.runtime.transformers.parameters import Parameters
from trtkit.runtime.transformers.self_check import CacheFindings, check_model
from trtkit.storage.checksums import json_checksum
from trtkit.storage.files import read_json, write_json
from trtkit.storage.manifest import Manifest
from trtkit.version import __version__


def findings_for(parameters: Parameters, manifest: Manifest) -> CacheFindings:
    """Only an engine's are kept, as its manifest vouches for every file."""
    key = [manifest.files, parameters.device.type, transformers.__version__, str(torch.__version__), __version__]
    path, is_kept = home() / "checks" / f"{json_checksum(key)[:32]}.json", manifest.kind == "engine"
    if is_kept:
        with suppress(TrtkitError, KeyError, TypeError):
            stored = read_json(path)
            if stored["checksum"] == json_checksum(fields := stored["findings"]):
                own = fields["abilities"]
                convention = own["convention"] and Convention(**own["convention"])
                return CacheFindings(**fields | {"abilities": CacheAbilities(**own | {"convention": convention})})
    with progress("Checking the model's cache"):
        findings = check_model(parameters)
    if is_kept:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, {"findings": asdict(findings), "checksum": json_checksum(asdict(findings))})
    return findings
