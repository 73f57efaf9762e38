import gc
import os
from functools import cache

import pytest
from _pytest import runner

# The networks are tiny, and threads only get in each other's way. Unlike torch.set_num_threads, this
# holds in new threads and processes too, whose products would otherwise round differently.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
# The ordinary tests are written for the processor, which `auto` would not choose beside a GPU.
if "UQCONVERT_TEST_DEVICE" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A fast path that falls back is an error, in subprocesses too.
os.environ["UQCONVERT_STRICT"] = "1"
# Python maps 16 kB more of its stack whenever a call needs it, and frees that on return, which an export does
# 20,000 times. Under one large frame there is room for all the others.
runner.runtestprotocol.__code__ = runner.runtestprotocol.__code__.replace(co_stacksize=2**17)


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
def quick_fx_patches():
    """Each trace swaps `__call__` and `__getattr__` of nn.Module, and Python then visits its thousands of subclasses.

    One Python function for another changes no slot of theirs, so it is enough to swap them and void the method cache.
    """
    from torch.fx._symbolic_trace import _PatchedFnSetAttr
    from torch.nn import Module

    (methods,) = gc.get_referents(vars(Module))

    def swap(patch, function):
        if patch.frame_dict is Module:
            methods[patch.fn_name] = function
            Module.__doc__ = Module.__doc__
        else:
            setattr(patch.frame_dict, patch.fn_name, function)

    _PatchedFnSetAttr.patch = lambda patch: swap(patch, patch.new_fn)
    _PatchedFnSetAttr.revert = lambda patch: swap(patch, patch.orig_fn)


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
