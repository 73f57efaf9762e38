"""The benchmark of int8 exports. The exports themselves take too long for a smoke test, and have tests of their own."""

from importlib.util import find_spec

from benchmarks.speed import int8


def test_int8(benchmark, data, monkeypatch):
    monkeypatch.setattr(int8, "in_int8", lambda model, val, path: int8.in_pytorch(model))
    source, abnn, text = benchmark("int8", data, "--val", 12, "--abnn-images", 8, "--adaptive-batches", 1)
    for table in (source, abnn, text):
        assert table.names[:2] == ["source", "source + temperature"] and table[-1]["NLL"].number > 0
    assert text["source"]["Accuracy"] == text["source + temperature, int8"]["Accuracy"]
    assert bool(abnn[-1]["Speed / torch-uncertainty's"]) == bool(find_spec("torch_uncertainty"))
