"""The task that gives each token of a text a class."""

from uqconvert.tasks.tokens.task import Tokens

__all__ = ["Tokens"]
