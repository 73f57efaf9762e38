"""The built-in rules. Importing this package fills the table."""

from uqconvert.methods.moments.rules import (  # noqa: F401
    arithmetic,
    attention,
    elementwise,
    linear,
    movement,
    noise,
    norms,
    pooling,
)
