"""Moment propagation. `rule` and `Gaussian` are public: with them a user adds an op to the table."""

from uqconvert.methods.moments import rules  # noqa: F401
from uqconvert.methods.moments.gaussian import Gaussian, rule
from uqconvert.methods.moments.method import Moments

__all__ = ["Gaussian", "Moments", "rule"]
