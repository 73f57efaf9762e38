"""Check what a user asks for. For a method or a task, one dataclass field gives the keyword, the flag, its help and its check."""

import dataclasses
import difflib
import functools
import inspect
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Annotated, Any, TypeVar

from uqconvert.errors import UQError

_BOUNDS = {"at_least": "ge", "above": "gt", "at_most": "le", "below": "lt"}
_PARAMETERS = "\n\nParameters, all by keyword:\n"
C = TypeVar("C", bound=type)
_type_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def option(default: Any, help: str, **bounds: float) -> Any:
    """A field that users set. `bounds` are any of `at_least`, `above`, `at_most` and `below`."""
    return dataclasses.field(default=default, metadata={"help": help, "bounds": bounds})


def options_of(cls: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if "help" in field.metadata]


def documented(example: str) -> Callable[[C], C]:
    """Add a class's options and an example to its docstring, so that `help` says what the flags say."""

    def extend(cls: C) -> C:
        options = "\n".join(
            f"    {each.name}={each.default!r}: {each.metadata['help']}" for each in options_of(cls)
        )
        cls.__doc__ = f"{description_of(cls)}{_PARAMETERS}{options}\n\nExample:\n    {example}"
        return cls

    return extend


def description_of(cls: type) -> str:
    """Its docstring, without what `documented` added."""
    return inspect.cleandoc(cls.__doc__ or "").partition(_PARAMETERS)[0]


def check_names(owner: str, given: Mapping[str, Any], known: list[str]) -> None:
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean '{near[0]}'? " if near else ""
            raise UQError(f"{owner} has no option '{name}'.", f"{hint}Its options: {', '.join(known)}.")


def check_options(instance: Any) -> None:
    """Check each option's type and range, and store it in its plain form."""
    hints = _type_hints(type(instance))
    for field in options_of(instance):
        value = _plain(field.name, getattr(instance, field.name), hints[field.name])
        if isinstance(value, int | float):
            check_range(field.name, value, **field.metadata["bounds"])
        object.__setattr__(instance, field.name, value)


def check_range(name: str, value: float, **bounds: float) -> None:
    limits = {_BOUNDS[kind]: bound for kind, bound in bounds.items()}
    try:
        _adapter(float, allow_inf_nan=False, **limits).validate_python([value * 1.0])  # True counts as 1.
    except (ValueError, TypeError, OverflowError) as error:
        wanted = " and ".join(f"{kind.replace('_', ' ')} {bound:g}" for kind, bound in bounds.items())
        raise UQError(f"{name}={value} is out of range.", f"It must be {wanted or 'finite'}.") from error


def _plain(name: str, value: Any, hint: Any) -> Any:
    kinds = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    for kind in kinds:
        if typing.get_origin(kind) is tuple:
            items = () if value is None else value if isinstance(value, tuple | list) else (value,)
            return tuple(_plain(name, item, typing.get_args(kind)[0]) for item in items)
        numpy_int = kind is int and isinstance(value, numbers.Integral) and not isinstance(value, int)
        with suppress(ValueError):
            return _adapter(kind).validate_python([int(value) if numpy_int else value])[0]
    wanted = [repr(choice) for kind in kinds for choice in typing.get_args(kind)] or [kinds[0].__name__]
    raise UQError(f"{name}={value!r} is not valid.", f"Use {' or '.join(wanted)}.")


@functools.cache
def _adapter(kind: Any, **limits: Any) -> Any:
    """A validator of a list of `kind`, because pydantic takes no configuration for a bare dataclass."""
    from pydantic import Field, TypeAdapter  # Here, so that `uqconvert --help` does not wait for it.

    checked: Any = list[Annotated[kind, Field(**limits)]]
    return TypeAdapter(checked, config={"strict": True, "arbitrary_types_allowed": True})


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        names = " ".join(missing)
        # A command with our own name would look for it on PyPI, where it is not published.
        raise UQError(
            f"{purpose} needs {', '.join(missing)}, from the '{extra}' extra.",
            f"Run: pip install {names} (or, in a clone: pip install '.[{extra}]')",
        )
