"""What tells one model from another, so that results can be matched with the model that gave them."""

import json

from uqconvert.engine.sampler import Sampler
from uqconvert.engine.weights import checksum, unique_tensors
from uqconvert.model.predictor import Predictor

# Which columns of a table are read changes no answer, and `record` holds remarks.
_COLUMNS, _REMARKS = ("columns", "ignored", "targets"), "record"


def identity_of(model: Predictor[Sampler]) -> str:
    """A checksum of the weights, the preprocessing and the calibration. It outlasts saving and loading."""
    state = model.state.to_json()
    del state[_REMARKS]
    settings = (state["preprocessing"] or {}).items()
    state["preprocessing"] = {name: value for name, value in settings if name not in _COLUMNS}
    # Read back first, since keys become text in a file, and a whole number may become a float.
    as_saved = json.loads(json.dumps([model.title, model.count(), state], default=str), parse_int=float)
    return checksum(unique_tensors(model), json.dumps(as_saved, sort_keys=True))
