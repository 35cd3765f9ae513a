from dataclasses import dataclass, fields, replace

import pytest

from trtkit.build.trtllm.settings import ENGINES, PYTORCH
from trtkit.model.families import FAMILIES
from trtkit.model.layers import Experts, Mla, Rope
from trtkit.model.settings import unlisted_setting
from trtkit.model.spec import LAYER_SETTINGS, ModelSpec

MISTRAL = ModelSpec("mistral", 200, 128, 2, 4, 2, 32, 256, 512, 32**-0.5, rope=Rope(32))


@pytest.mark.parametrize("table", [ENGINES, PYTORCH])
def test_a_new_field_is_refused_until_it_is_listed(table):
    @dataclass(frozen=True)
    class Later(ModelSpec):
        sinks: bool = False

    later = Later(**{field.name: getattr(MISTRAL, field.name) for field in fields(MISTRAL)})
    assert unlisted_setting(later, table["mistral"].settings) is None
    assert unlisted_setting(replace(later, sinks=True), table["mistral"].settings) == "sinks = True"


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"attention_scale": 0.5}, "attention_scale = 0.5"),
        ({"logit_softcap": 30.0}, "logit_softcap = 30.0"),
        ({"rope": Rope(16)}, "rope.dims = 16"),
        ({"rope": Rope(32, interleaved=True)}, "rope.interleaved = True"),
        ({"experts": Experts(4, 2, 64)}, "experts"),
    ],
)
def test_a_setting_that_a_family_does_not_list_must_have_its_default(change, found):
    assert {
        unlisted_setting(replace(MISTRAL, **change), table["mistral"].settings) for table in (ENGINES, PYTORCH)
    } == {found}


def test_the_tables_name_only_what_exists():
    parts = {"": ModelSpec, "rope.": Rope, "overrides.rope.": Rope, "experts.": Experts, "mla.": Mla}
    names = {prefix + field.name for prefix, part in parts.items() for field in fields(part)}
    names |= {f"overrides.{setting}" for setting in LAYER_SETTINGS}
    for table in (ENGINES, PYTORCH):
        assert table.keys() <= FAMILIES.keys() and set().union(*(theirs.settings for theirs in table.values())) <= names
