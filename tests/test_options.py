from dataclasses import dataclass, make_dataclass
from fractions import Fraction
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from uqconvert.errors import UQError
from uqconvert.options import check_options, check_range, option


@dataclass
class Schedule:
    steps: int = 1


def checked(hint, value, **bounds):
    instance = make_dataclass("Outside", [("x", hint, option(None, "Help.", **bounds))], frozen=True)(value)
    check_options(instance)
    return instance.x


@pytest.mark.parametrize(
    ("hint", "value", "stored"),
    [
        (int, np.int64(3), 3),
        (float, 3, 3.0),
        (float, np.float32(0.5), 0.5),
        (float, np.float64(0.5), 0.5),
        (float, Fraction(1, 2), 0.5),
        (float | None, None, None),
        (bool, True, True),
        (Literal["a", "b"], "b", "b"),
        (tuple[str, ...], "fc", ("fc",)),
        (tuple[str, ...], None, ()),
        (tuple[float, ...], [1, np.int8(2)], (1.0, 2.0)),
        (Literal["auto"] | tuple[int, ...], 2, (2,)),
        (Path, Path("a"), Path("a")),
        (Schedule, Schedule(), Schedule()),
        (slice, slice(2), slice(2)),
    ],
)
def test_an_option_is_stored_in_its_plain_form(hint, value, stored):
    assert repr(checked(hint, value)) == repr(stored)


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (int, True, "x=True is not valid. Use int."),
        (int, 2.0, "x=2.0 is not valid. Use int."),
        (float, "0.5", "x='0.5' is not valid. Use float."),
        (float, True, "x=True is not valid. Use float."),
        (bool, 1, "x=1 is not valid. Use bool."),
        (Literal["a", "b"], ["a"], "x=['a'] is not valid. Use 'a' or 'b'."),
        (tuple[str, ...], ["a", 1], "x=1 is not valid. Use str."),
        (float, 0, "x=0.0 is out of range. It must be above 0 and at most 1."),
        (int | None, 2, "x=2 is out of range. It must be above 0 and at most 1."),
    ],
)
def test_a_faulty_option_is_explained(hint, value, message):
    with pytest.raises(UQError) as caught:
        checked(hint, value, above=0, at_most=1)
    assert str(caught.value) == message


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 10**400, "1", None], ids=type)
def test_a_number_must_be_finite(value):
    with pytest.raises(UQError, match="It must be finite"):
        check_range("x", value)


def test_only_at_least_and_at_most_include_the_bound():
    assert checked(int, 1, at_least=1, at_most=1) == checked(bool, True, at_least=1) == 1
    for bounds in ({"above": 1}, {"below": 1}):
        with pytest.raises(UQError, match="out of range"):
            check_range("x", 1, **bounds)
