import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

# Without a GPU, Triton's interpreter runs the GPU kernels.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Workers share the cores, and torch's idle threads spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    config.addinivalue_line("markers", "real_models: downloads a small model from the Hugging Face hub")
    # Tests get a fresh TRTKIT_HOME, which must not mean compiling the CPU kernels again.
    os.environ.setdefault("NUMBA_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "numba"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or fills the developer's own engine cache."""
    os.environ["TRTKIT_HOME"] = str(tmp_path_factory.mktemp("trtkit-home"))


@pytest.fixture
def trtllm(tmp_path_factory, monkeypatch):
    from support.trtllm import StandIn

    stand_in = StandIn(tmp_path_factory.mktemp("site") / "packages", monkeypatch)
    stand_in.forget()
    yield stand_in
    stand_in.forget()
