"""Decides whether a model has a family, and describes one that has none.

Only the latter imports torch and transformers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from trtkit.convert.settings import check_settings
from trtkit.errors import TrtkitError
from trtkit.model.families import Description, describe
from trtkit.model.families.config import NoFamilyError
from trtkit.model.tree_spec import TreeSpec
from trtkit.model.weights import WeightInfo
from trtkit.storage.files import read_json
from trtkit.storage.manifest import Manifest, read_manifest
from trtkit.storage.source import CONFIG, Source, has_weights


@dataclass(frozen=True)
class TreeDescription:
    """What a `Description` is to a model with a family."""

    spec: TreeSpec
    config: Mapping[str, Any]  # config.json's fields
    list_weights: Callable[[], Mapping[str, WeightInfo]]

    @property
    def weights(self) -> Mapping[str, WeightInfo]:
        """From the files' headers where they are here, and otherwise only the matrices, from the config."""
        return self.list_weights()


def family_refusal(config: Mapping[str, Any], owner: str) -> NoFamilyError | None:
    """Why no family implements this config. One that is broken raises, and so never falls back."""
    try:
        check_settings(describe(config, owner))
    except NoFamilyError as refusal:
        return refusal
    return None


def has_family(source: Source) -> bool:
    if source.kind == "huggingface":
        return family_refusal(read_json(source.folder / CONFIG), source.name) is None
    return not isinstance(read_manifest(source.folder).spec, TreeSpec)


@contextmanager
def falling_back(refusal: NoFamilyError | None) -> Iterator[None]:
    """Where transformers fails on a setting that a family has refused, the family's words say more."""
    try:
        yield
    except TrtkitError as error:
        if refusal and refusal.setting:
            raise TrtkitError(f"{refusal} It cannot be opened without its family either: {error}") from error
        raise


def describe_source(source: Source) -> Description | TreeDescription:
    if source.kind != "huggingface":
        return describe_stored(source.folder, read_manifest(source.folder))
    config = read_json(source.folder / CONFIG)
    if not (refusal := family_refusal(config, source.name)):
        return describe(config, source.name)

    from trtkit.convert.module_tree.analysis import analyze, summarize
    from trtkit.convert.module_tree.skeleton import build_skeleton
    from trtkit.convert.module_tree.weight_infos import outline_infos

    with falling_back(refusal):
        network = build_skeleton(config, source.name)
        outline = analyze(network, source.name)

    def list_weights() -> Mapping[str, WeightInfo]:
        return _stored_weights(source.folder, source.name) if has_weights(source.folder) else outline_infos(outline)

    return TreeDescription(summarize(network, outline, config, refusal.cause), config, cache(list_weights))


def describe_stored(folder: Path, manifest: Manifest) -> Description | TreeDescription:
    if isinstance(manifest.spec, TreeSpec):
        list_weights = cache(lambda: _stored_weights(folder, str(folder), manifest))
        return TreeDescription(manifest.spec, manifest.source_config, list_weights)
    return describe(manifest.source_config, manifest.source)._replace(spec=manifest.spec)


def _stored_weights(folder: Path, name: str, manifest: Manifest | None = None) -> Mapping[str, WeightInfo]:
    from trtkit.convert.module_tree.model import TreeModel

    return TreeModel(folder, name, manifest=manifest).infos
