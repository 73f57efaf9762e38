"""What `evaluate` and its report say of the stored decisions."""

import pytest
import torch
from problems import Blobs, generator
from scipy import stats

import uqconvert as uq
from uqconvert.decisions.audit import p_value_of_misses
from uqconvert.evaluation.results import read_result
from uqconvert.report.tables import tables_of

BLOBS = Blobs()
JUNK = 8 * torch.randn(200, 6, generator=generator(0))


@pytest.fixture(scope="module")
def model():
    return uq.calibrate(BLOBS.source(), BLOBS.data(3000, 0), max_error=0.03)


def share(values):
    return pytest.approx(values.double().mean().item())


def test_the_figures_are_those_of_predict(model):
    x, y = BLOBS.data(1000, 1)
    found, p = uq.evaluate(model, (x, y), {"junk": JUNK})["decisions"], model.predict(x)
    assert found["acceptance"]["accepted"] == share(p.accepted)
    assert found["acceptance"]["error_accepted"] == share((p.label != y)[p.accepted])
    assert found["flag"]["false_alarms"] == share(p.is_ood)
    assert found["flag"]["ood"]["junk"]["caught"] == share(model.predict(JUNK).is_ood)
    covered = p.prediction_set.gather(1, y[:, None])[:, 0]
    assert found["sets"]["coverage"] == share(covered)
    assert found["sets"]["worst_class"]["coverage"] == share(
        min(covered[y == k].double().mean() for k in range(4))
    )
    assert {part["promise"]["status"] for part in found.values()} == {"held"}


def test_the_p_values_agree_with_scipy(model):
    x, y = BLOBS.data(500, 1)
    p = model.predict(x)
    x, y = x[p.accepted][:120], p.label[p.accepted][:120]
    found = uq.evaluate(model, (x, torch.cat([(y[:9] + 1) % 4, y[9:]])))["decisions"]
    assert found["acceptance"]["promise"]["p_value"] == pytest.approx(stats.binom.sf(8, 120, 0.03))
    missed = torch.arange(300) < 28
    expected = stats.betabinom.sf(27, 300, 0.05 * 1000, 0.95 * 1000)
    assert p_value_of_misses(missed, torch.ones(300), 0.05, 999) == pytest.approx(expected)


def test_the_report_opens_with_the_decision(model, tmp_path):
    result = uq.evaluate(model, BLOBS.data(1000, 1), {"<i>junk": JUNK})
    uq.write_report(result, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text().split("<body>")[1]
    assert 'class="verdict good">The model answers' in page and 'class="bad"' not in page
    assert page.index("answered automatically") < page.index("&lt;i&gt;junk caught") < page.index("NLL")
    assert "Mutual information" not in page and "Diversity" not in page


def test_the_table_of_unfamiliar_inputs_leads_with_the_stored_detector(model):
    x, y = BLOBS.data(200, 1)
    result = read_result(uq.evaluate(model, (x, y), {"junk": JUNK, "near": x + 1}))
    rows = next(table.rows for table in tables_of(result) if "AUROC" in table.header)
    known = model.predict(x).ood_score
    for row, name, other in zip(rows, ("junk", "near"), (JUNK, x + 1), strict=False):
        auroc = (model.predict(other).ood_score[:, None] > known).double().mean()
        assert [row[0], *row[2:4]] == [name, "detector auto", f"{auroc:.2%}"]
    assert "entropy" in [row[2] for row in rows[2:]]


def test_a_bad_result_looks_bad(model, tmp_path):
    result = uq.evaluate(model, Blobs(distance=1.2).data(1000, 1))
    assert result["decisions"]["acceptance"]["promise"]["status"] == "broken"
    uq.write_report(result, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert (
        'class="verdict bad"' in page
        and "The promise on the error rate and on coverage was broken"
        in page.replace(" and on false alarms", "")
    )
