"""Take apart and rebuild values that are neither arrays nor pytrees, such as dates and frames.

A file can only name an entry of `CODECS`, so it cannot choose what code runs.
"""

import datetime
import decimal
import enum
import fractions
import importlib
import pathlib
import sys
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from latentsp.core.status import Status


class CannotRebuild(ValueError):
    """A file is intact, but needs something that is missing or does not fit, such as `like`."""


class Codec(NamedTuple):
    """How the values of one class are stored."""

    parts: Callable[[Any], tuple]  # takes a value apart, into values that can be stored
    build: Callable[..., Any]  # makes the value again, with those parts as its arguments


def _text(build: Callable[[str], Any]) -> Codec:
    """The codec of a class whose values `build` can parse from their `str`."""
    return Codec(lambda value: (str(value),), build)


def _pandas(name: str) -> Callable[..., Any]:
    """The constructor `pandas.<name>`, which imports pandas only when called: it is optional."""
    return lambda *parts, **named: getattr(importlib.import_module("pandas"), name)(*parts, **named)


def _random_state(state: dict) -> np.random.RandomState:
    """A NumPy generator in this state. The state may name only a bit generator that is listed."""
    classes = np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox
    by_name = {cls.__name__: cls for cls in (*classes, np.random.SFC64)}
    generator = np.random.RandomState(by_name[state["bit_generator"]]())
    generator.set_state(state)
    return generator


def _find_enum(module: str, name: str) -> Any:
    """The enum class, or None. Its module is never imported, since that would run its code."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, enum.EnumType) else None


def _member_parts(member: enum.Enum) -> tuple:
    """The names by which `_member` finds this member of an enum again."""
    cls = type(member)
    if (
        _find_enum(cls.__module__, cls.__qualname__) is not cls
        or member.name not in cls.__members__
    ):
        raise TypeError("an enum must be defined outside any function, and the member have a name")
    return cls.__module__, cls.__qualname__, member.name


def _member(module: str, name: str, member: str) -> enum.Enum:
    if (cls := _find_enum(module, name)) is None or member not in cls.__members__:
        raise CannotRebuild(f"it holds {name}.{member}, so first import that enum from {module}")
    return cls[member]


# The keys are written into files. Each is a top-level package and the name of a class.
CODECS: dict[str, Codec] = {
    "enum": Codec(_member_parts, _member),
    # `Status` is our enum of a computation's outcomes, and is stored by its number.
    "latentsp.Status": Codec(lambda status: (status.value,), Status),
    "builtins.complex": Codec(lambda z: (z.real, z.imag), complex),
    "builtins.range": Codec(lambda r: (r.start, r.stop, r.step), range),
    "datetime.date": _text(datetime.date.fromisoformat),
    "datetime.time": _text(datetime.time.fromisoformat),
    "datetime.datetime": _text(datetime.datetime.fromisoformat),
    "datetime.timedelta": Codec(lambda t: (t.days, t.seconds, t.microseconds), datetime.timedelta),
    "decimal.Decimal": _text(decimal.Decimal),
    "fractions.Fraction": Codec(lambda x: (x.numerator, x.denominator), fractions.Fraction),
    "uuid.UUID": _text(uuid.UUID),
    "pathlib.PosixPath": _text(pathlib.Path),
    "pathlib.WindowsPath": _text(pathlib.Path),
    "numpy.RandomState": Codec(lambda rng: (rng.get_state(legacy=False),), _random_state),
    "numpy.MaskedConstant": Codec(lambda _: (), lambda: np.ma.masked),
    "numpy.MaskedArray": Codec(
        lambda x: (np.asarray(x), np.ma.getmaskarray(x), x.fill_value),
        lambda data, mask, fill: np.ma.MaskedArray(data, mask, fill_value=fill),
    ),
    "pandas.Series": Codec(
        lambda x: (x.to_numpy(), x.index.tolist(), x.name),
        lambda values, index, name: _pandas("Series")(values, _pandas("Index")(index), name=name),
    ),
    "pandas.DataFrame": Codec(
        lambda x: (x.to_numpy(), x.index.tolist(), x.columns.tolist()),
        lambda values, *axes: _pandas("DataFrame")(values, *map(_pandas("Index"), axes)),
    ),
    "pandas.Timestamp": _text(_pandas("Timestamp")),
    "pandas.Timedelta": _text(_pandas("Timedelta")),
    "pandas.Period": Codec(lambda x: (str(x), x.freqstr), _pandas("Period")),
    "pandas.Interval": Codec(lambda x: (x.left, x.right, x.closed), _pandas("Interval")),
}


def codec_name(value: Any) -> str | None:
    """The value's key in `CODECS`, or None.

    A key names the package and not the module, since packages move classes between their modules.
    A subclass of an array, such as a masked array's, is stored as its nearest listed base class.
    """
    for cls in type(value).__mro__ if isinstance(value, np.ndarray) else [type(value)]:
        if (name := f"{cls.__module__.partition('.')[0]}.{cls.__name__}") in CODECS:
            return name
    return "enum" if isinstance(value, enum.Enum) else None
