"""A format that a table lacks is refused by name, before anything is written."""

import pytest

from support.golden import save_golden_model
from trtkit.build import native
from trtkit.errors import TrtkitError
from trtkit.model.formats import FORMATS, INT8, WeightFormat
from trtkit.quantize import quantize
from trtkit.quantize.modelopt import MODELOPT_FORMATS
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.engine_folder import choose_limits

NEW = WeightFormat("int8", group_size=2)


def test_a_new_format_is_refused_until_each_table_has_it(tmp_path, monkeypatch):
    source = save_golden_model("llama", tmp_path / "model")
    monkeypatch.setitem(FORMATS, NEW.name, NEW)
    with pytest.raises(TrtkitError, match="no quantizer for int8-g2"):
        quantize(source, tmp_path / "out", quant=NEW.name, layers="all")
    assert list(tmp_path.iterdir()) == [source]
    monkeypatch.setitem(MODELOPT_FORMATS, NEW, MODELOPT_FORMATS[INT8])

    checkpoint = Checkpoint(quantize(source, tmp_path / "out", quant=NEW.name, layers="all"))
    assert checkpoint.block("layers.0.ffn.up").format == checkpoint.block("head").format == NEW
    with pytest.raises(TrtkitError, match="cannot hold int8-g2 weights"):
        native.write_engine(checkpoint, tmp_path / "engine", choose_limits(checkpoint.spec), [], checkpoint.folder)
    assert not (tmp_path / "engine").exists()
