import json
import shutil
from functools import cache

import pytest

from support.any_models import decoder_types, save_tiny_model
from trtkit.convert.module_tree.skeleton import IS_TRANSFORMERS_4


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder for a model type, with any changes to its config."""

    @cache
    def saved(kind):
        if kind not in decoder_types() or (IS_TRANSFORMERS_4 and kind in ("mamba", "qwen2_vl")):
            pytest.skip(f"no tiny {kind} can be made with this transformers")
        return save_tiny_model(kind, tmp_path_factory.mktemp(kind))

    def folder(kind, **changes):
        if not changes:
            return saved(kind)
        changed = shutil.copytree(saved(kind), tmp_path_factory.mktemp(kind), dirs_exist_ok=True)
        (changed / "config.json").write_text(json.dumps(json.loads((changed / "config.json").read_text()) | changes))
        return changed

    return folder
