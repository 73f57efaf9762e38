import gc
import os
from functools import cache

import pytest

# The networks are tiny, and threads only get in each other's way. Unlike torch.set_num_threads, this
# holds in new threads and processes too, whose products would otherwise round differently.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
# The ordinary tests are written for the processor, which `auto` would not choose beside a GPU.
if "UQCONVERT_TEST_DEVICE" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A fast path that falls back is an error, in subprocesses too.
os.environ["UQCONVERT_STRICT"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch, timm and transformers makes a million objects and hardly any garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def survivors_frozen():
    """What outlasts a file's tests is mostly late imports and caches, which each full collection would walk again."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def one_onnx_registry():
    """Each export would parse the source of every ONNX operator again."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))


@pytest.fixture(scope="session", autouse=True)
def few_resamples():
    """Most tests that score a model read no interval. It gives the usual number."""
    from uqconvert.evaluation import scored

    usual, scored._RESAMPLES = scored._RESAMPLES, 10
    return usual


@pytest.fixture
def all_resamples(few_resamples, monkeypatch):
    monkeypatch.setattr("uqconvert.evaluation.scored._RESAMPLES", few_resamples)


@pytest.fixture
def no_trade(monkeypatch):
    """A simulation reads only the rule. The table of what other error rates would accept fits five more."""
    monkeypatch.setattr("uqconvert.decisions.certifying._rates_around", lambda rate: [])
