"""Decides whether a model has a family, and describes one that is stored in the Hugging Face layout.

That is a model without a family, or one whose family `keeps_hf_layout`. Only its module tree imports torch and
transformers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtkit.convert.settings import check_settings
from trtkit.errors import TrtkitError
from trtkit.model.families import Description, describe
from trtkit.model.families.config import NoFamilyError
from trtkit.model.tree_spec import TreeSpec
from trtkit.model.weights import WeightInfo
from trtkit.storage.files import read_json
from trtkit.storage.manifest import Manifest, read_manifest
from trtkit.storage.source import CONFIG, Source, has_weights

if TYPE_CHECKING:
    from trtkit.convert.module_tree.outline import Outline


@dataclass(frozen=True)
class TreeDescription:
    """What a `Description` is to a model that is stored as TensorRT-LLM's checkpoint."""

    config: Mapping[str, Any]  # config.json's fields
    summarize: Callable[[], TreeSpec]
    list_weights: Callable[[], Mapping[str, WeightInfo]]
    by_family: Description | None = None  # with it, trtkit's own decoder can run the model

    @property
    def spec(self) -> TreeSpec:
        return self.summarize()

    @property
    def weights(self) -> Mapping[str, WeightInfo]:
        """From the files' headers where they are here, and otherwise only the matrices, from the config."""
        return self.list_weights()


def find_family(config: Mapping[str, Any], owner: str) -> Description | NoFamilyError:
    """Or why none implements this config. One that is broken raises, and so never falls back."""
    try:
        check_settings(description := describe(config, owner))
    except NoFamilyError as refusal:
        return refusal
    return description


def is_read_as_tree(found: Description | NoFamilyError) -> bool:
    return isinstance(found, NoFamilyError) or found.family.keeps_hf_layout


def stored_family(manifest: Manifest) -> Description | None:
    """A folder in the Hugging Face layout states none. It has whichever this release has for its config."""
    if not isinstance(manifest.spec, TreeSpec):
        return describe(manifest.source_config, manifest.source)._replace(spec=manifest.spec)
    with suppress(TrtkitError):
        if isinstance(found := find_family(manifest.source_config, manifest.source), Description):
            return found
    return None


def family_of(source: Source) -> Description | None:
    if source.kind != "huggingface":
        return stored_family(read_manifest(source.folder))
    found = find_family(read_json(source.folder / CONFIG), source.name)
    return found if isinstance(found, Description) else None


def has_family(source: Source) -> bool:
    return family_of(source) is not None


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
    found = find_family(config, source.name)
    if isinstance(found, Description) and not is_read_as_tree(found):
        return found
    return _describe_tree(config, source.name, found, source.folder)


def _describe_tree(
    config: Mapping[str, Any], name: str, found: Description | NoFamilyError, folder: Path | None
) -> TreeDescription:
    """`folder` is where the Hugging Face model's weights are, or will be."""
    by_family, refusal = (found, None) if isinstance(found, Description) else (None, found)

    @cache
    def analyzed() -> tuple[TreeSpec, Outline]:
        from trtkit.convert.module_tree.analysis import analyze, summarize
        from trtkit.convert.module_tree.skeleton import build_skeleton

        with falling_back(refusal):
            network = build_skeleton(config, name)
            outline = analyze(network, name)
        return summarize(network, outline, config, refusal.cause if refusal else ""), outline

    @cache
    def list_weights() -> Mapping[str, WeightInfo]:
        from trtkit.convert.module_tree.weight_infos import outline_infos

        return _stored_weights(folder, name) if folder and has_weights(folder) else outline_infos(analyzed()[1])

    if refusal:
        analyzed()  # nothing else has shown that this is a model at all
    return TreeDescription(config, lambda: analyzed()[0], list_weights, by_family)


def describe_stored(folder: Path, manifest: Manifest) -> Description | TreeDescription:
    by_family = stored_family(manifest)
    if isinstance(spec := manifest.spec, TreeSpec):
        list_weights = cache(lambda: _stored_weights(folder, str(folder), manifest))
        return TreeDescription(manifest.source_config, lambda: spec, list_weights, by_family)
    assert by_family
    if is_read_as_tree(by_family):  # an engine, which has only the decoder's weights
        return _describe_tree(manifest.source_config, manifest.source, by_family, None)
    return by_family


def _stored_weights(folder: Path, name: str, manifest: Manifest | None = None) -> Mapping[str, WeightInfo]:
    from trtkit.convert.module_tree.model import TreeModel

    return TreeModel(folder, name, manifest=manifest).infos
