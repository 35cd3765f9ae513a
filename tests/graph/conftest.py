from functools import cache

import pytest

from support.graphs import tiny_checkpoint


@pytest.fixture(scope="package")
def checkpoint_of(tmp_path_factory):
    return cache(lambda name: tiny_checkpoint(name, tmp_path_factory.mktemp(name)))
