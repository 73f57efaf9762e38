"""Plots and the HTML report. They need the `report` extra."""

from uqconvert import extras


def require_extra() -> None:
    extras.require("report", "A plot or report", "matplotlib", "jinja2")
