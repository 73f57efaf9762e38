"""Compare results that are nested as JSON is."""

import pytest


def nearly(value, **tolerance):
    """`value`, with `pytest.approx` in place of each float."""
    if isinstance(value, dict):
        return {key: nearly(each, **tolerance) for key, each in value.items()}
    if isinstance(value, list):
        return [nearly(each, **tolerance) for each in value]
    return pytest.approx(value, **tolerance) if isinstance(value, float) else value
