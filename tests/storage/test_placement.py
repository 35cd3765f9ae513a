import pytest

from support.specs import SPECS
from trtkit.errors import TrtkitError
from trtkit.model import weights
from trtkit.model.formats import FP8, INT8
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.storage.checkpoint import rank_contents
from trtkit.storage.placement import Placement


def test_a_weight_that_no_rule_places_is_an_error(monkeypatch):
    usual = weights.layer_weights

    def with_sinks(spec, layer):
        return [*usual(spec, layer), weights.WeightInfo("sinks", (6,), "bias", layer)]

    monkeypatch.setattr(weights, "layer_weights", with_sinks)
    with pytest.raises(TrtkitError, match=r"no place for layers\.0\.sinks"):
        Placement(SPECS["grouped"], Layout())


def test_so_is_one_that_is_placed_only_in_part(monkeypatch):
    monkeypatch.setattr(Placement, "_by_columns", lambda self, *weight: self._by_rows(*weight)[: 1 - self._tp_rank])
    with pytest.raises(TrtkitError, match=r"no place for layers\.0\.out"):
        Placement(SPECS["grouped"], Layout(tp=2))


def test_matrices_in_one_tensor_cannot_differ_in_format():
    placement = Placement(SPECS["grouped"], Layout(fused_gate_up=True))
    formats = Recipe(INT8.name).formats_of(placement.weights.values(), "float16") | {"layers.1.ffn.up": FP8}
    with pytest.raises(TrtkitError, match=r"layers\.1\.ffn\.up cannot be fp8"):
        rank_contents(placement, formats, "float16")
