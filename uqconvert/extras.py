"""Say how to install an optional part that is missing."""

from importlib.util import find_spec

from uqconvert.errors import UQError


def require(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        names = " ".join(missing)
        # A command with our own name would look for it on PyPI, where it is not published.
        raise UQError(
            f"{purpose} needs {', '.join(missing)}, from the '{extra}' extra.",
            f"Run: pip install {names} (or, in a clone: pip install '.[{extra}]')",
        )
