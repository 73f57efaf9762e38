"""`compare`: try the methods on one network, and say which, if any, beats a temperature."""

from uqconvert.comparison.comparing import ORDER, compare
from uqconvert.comparison.contest import Comparison

__all__ = ["ORDER", "Comparison", "compare"]
