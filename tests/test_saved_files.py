import json

import pytest
from networks import small_cnn
from saved_files import FOLDER, figures
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.methods import METHODS


@pytest.mark.parametrize("name", sorted({*METHODS, *(path.stem for path in FOLDER.glob("*.json"))}))
def test_an_earlier_file_gives_its_predictions(name):
    model = uq.load(FOLDER / f"{name}.safetensors", base=small_cnn())
    assert_close(figures(model), json.loads((FOLDER / f"{name}.json").read_text()), atol=2e-6, rtol=1e-3)
