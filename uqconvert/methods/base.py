"""Released programs import these names from here. `uqconvert.extend` has them too."""

from uqconvert.method import Handle, Method, Setup, usable

__all__ = ["Handle", "Method", "Setup", "usable"]
