import json

import pytest
from comparing import nearly
from saved_tasks import CASES, TASKS_FOLDER, figures

import uqconvert as uq


@pytest.mark.parametrize("name", CASES)
def test_a_saved_task_gives_its_guarantees_and_its_rows(name):
    case, path = CASES[name], TASKS_FOLDER / f"{name}.safetensors"
    expected = json.loads(path.with_suffix(".json").read_text())
    assert figures(uq.load(path, base=case.base()), case) == nearly(expected, rel=2e-3, abs=1e-3)
