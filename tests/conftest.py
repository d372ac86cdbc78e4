import functools

import pytest
from hypothesis import HealthCheck, settings

import caffelite
from caffelite.engines import ENGINES, GPU_ENGINES
from caffelite.engines.numba import native
from caffelite.errors import logger

from .dry_gpu import DryGpu

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@functools.cache
def why_no_gpu():
    try:
        caffelite.set_mode_gpu()
    except caffelite.EngineError as error:
        return str(error)
    caffelite.set_mode_cpu()
    return None


def use_gpu():
    if reason := why_no_gpu():
        pytest.skip(reason)
    caffelite.set_mode_gpu()


@pytest.fixture(autouse=True)
def fresh_state():
    caffelite.set_random_seed(0)
    level = logger.level
    yield
    caffelite.set_mode_cpu()
    assert logger.level == level, "a command must leave the log as it found it"


@pytest.fixture(autouse=True, scope="session")
def timings_of_our_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_CACHE_DIR", str(native.cache_folder().parent))  # compiled kernels stay where they are
        patch.setenv("CAFFELITE_CACHE_DIR", str(tmp_path_factory.mktemp("timings")))
        yield


@pytest.fixture
def gpu():
    use_gpu()


@pytest.fixture(params=["cpu", "gpu"])
def mode(request):
    if request.param == "gpu":
        use_gpu()
    return request.param


@pytest.fixture(params=ENGINES)
def engine(request):
    if request.param in GPU_ENGINES:
        use_gpu()
    return request.param


@pytest.fixture
def dry_gpu(monkeypatch):
    yield from DryGpu().install(monkeypatch)
