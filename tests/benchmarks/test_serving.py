"""The benchmark of the server, which here runs in a thread."""

import threading
import time
from contextlib import contextmanager

import uqconvert as uq
from benchmarks.speed import serving
from uqconvert.serving.limits import Limits
from uqconvert.serving.running import listen, server_for


@contextmanager
def served_here(file, threads):
    server, listener = server_for(uq.load(file), Limits()), listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    (thread := threading.Thread(target=server.run, args=[[listener]])).start()
    try:
        yield port, time.process_time
    finally:
        server.should_exit = True
        thread.join()


def test_serving(benchmark, data, smaller):
    smaller("speed.serving", served=served_here, CLIENTS=4)
    ((row,),) = benchmark("serving", data, "--cases", "minilm", "--requests", 10, "--rounds", 1)
    assert row["Same answers"] == "10 of 10" and row["Largest gap in confidence"].number < 1e-4
    assert row["Ratio"].number > 0


def test_serving_sees_another_answer(monkeypatch):
    def answers(port, texts, clients):
        return [{"class": "a", "confidence": 0.5}, {"class": str(clients), "confidence": 1 / clients}]

    monkeypatch.setattr(serving, "answers", answers)
    assert serving.race(0, time.process_time, ["a", "b"], 1)[-2:] == ["1 of 2", "9e-01"]
