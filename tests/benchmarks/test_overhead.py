import sys
from contextlib import redirect_stdout


def test_overhead(benchmark, data, smaller, monkeypatch):
    def script_here(code, *words):
        monkeypatch.setattr(sys, "argv", ["-c", *map(str, words)])
        with redirect_stdout(None):
            exec(code, {})

    calls = {"MiniLM": 2, "DistilBERT": 2, "MLP": 60}
    smaller("speed.overhead", CALLS=calls, EXAMPLES_PER_INTENT=32, script=script_here)
    monkeypatch.setattr("compileall.compile_dir", lambda *_, **__: None)
    calls, commands = benchmark("overhead", data, "--rounds", 1)
    assert len(calls) == 5 and commands.names == ["MiniLM", "ResNet-18"]
    assert all(row["Ratio"].number > 0 for row in (*calls, *commands))
