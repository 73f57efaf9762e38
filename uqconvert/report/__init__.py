"""Plots and the HTML report. They need the `report` extra."""

from importlib.util import find_spec

from uqconvert.errors import UQError


def require_extra() -> None:
    if not all(map(find_spec, ("matplotlib", "jinja2"))):
        raise UQError(
            "Plots and reports need matplotlib and jinja2.",
            "Install them with: pip install 'uqconvert[report]'",
        )
