"""A calibrated source is scored beside its uncalibrated self without running the network again."""

import pandas as pd
import pytest
import text_models
import writers
from comparing import nearly
from every_task import JOBS
from toy_detector import Grid, scenes, toy_model

import uqconvert as uq
from uqconvert.evaluation import scored

pytestmark = pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")


def of_job(job):
    net = job.net()
    return (
        net,
        uq.convert(net, "source", task=job.task, example_input=job.inputs()),
        job.data(),
        job.inputs(seed=7),
    )


def of_boxes():
    return Grid(), toy_model(), scenes(12, 0), scenes(3, 1)


def of_text():
    net = writers.writer()
    model = uq.convert(net, "source", tokenizer=writers.tokenizer(), prompt=writers.PROMPT, max_new_tokens=3)
    return net, model, writers.labelled(model, 12), writers.questions(3, seed=1)


def of_spans():
    net, rows = text_models.network("BertForQuestionAnswering"), pd.DataFrame(text_models.questions(12))
    return net, uq.convert(net, "source", tokenizer=text_models.tokenizer()), rows, rows[:3]


@pytest.mark.parametrize("kind", [*JOBS, of_boxes, of_text, of_spans])
def test_it_equals_a_pass_of_its_own(kind, monkeypatch):
    net, model, data, other = kind() if callable(kind) else of_job(JOBS[kind])
    uq.calibrate(model, data, coverage=None, false_alarm=None)
    wanted, passes = uq.evaluate(model, data, {"other": other}, source=net), []
    monkeypatch.setattr(
        scored, "each_batch", lambda *a, run=scored.each_batch, **o: passes.append(1) or run(*a, **o)
    )
    found = uq.evaluate(model, data, {"other": other})
    assert len(passes) == 2 and found["source"]["nll"] != found["model"]["nll"]
    assert found == nearly(wanted, rel=1e-4, abs=1e-5)
