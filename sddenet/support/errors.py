"""The library's errors and warnings, and reporting a user's mistake at their own line."""

from __future__ import annotations

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

REMEDY = (
    "Keep logs, roots and divisions in range with np.maximum, bound the control with `control_bounds`, "
    "or use more steps. In training, try a lower learning rate or float64."
)


class DivergenceError(ArithmeticError):
    """Values stopped being finite. After training, `result` holds the last good weights."""

    result: Any = None


class Unknown(ValueError):
    """A `word` that is not among the choices."""

    word = ""


class Untraceable(TypeError):
    """Python or NumPy asked for the one value of something that differs from path to path."""


class StoppedWarning(RuntimeWarning):
    """A run was stopped before its end."""


class OutOfRangeWarning(UserWarning):
    """A policy was given a parameter beyond those that it was trained on."""


_PACKAGE = Path(__file__).parents[1], Path(__file__).parents[2] / "cli"  # the second in a checkout
_LIBRARIES = (str(Path(np.__file__).parents[1]), sysconfig.get_path("stdlib"), "<")


def is_users(filename: str) -> bool:
    """Whether code is the user's own, and not a library's."""
    if filename.startswith(("<stdin", "<string", "<ipython", "<python-input")):
        return True
    return not filename.startswith(_LIBRARIES) and not any(Path(filename).is_relative_to(own) for own in _PACKAGE)


def location(method: Any, error: BaseException | None = None) -> tuple[str, str]:
    """The user's innermost line in a traceback, or else the method's first, and its text."""
    name, code = getattr(method, "__name__", str(method)), getattr(method, "__code__", None)
    frames = traceback.extract_tb(error.__traceback__) if error else []
    frames = [f for f in frames if is_users(f.filename) or (code and f.filename == code.co_filename)]
    if frames:
        return f"{frames[-1].filename}, line {frames[-1].lineno}, in {frames[-1].name}", frames[-1].line or ""
    return (f"{code.co_filename}, line {code.co_firstlineno}, in {name}" if code else name), ""


@contextmanager
def blaming(method: Any) -> Iterator[None]:
    """Report whatever goes wrong in a user's method as a ValueError or TypeError at their own line."""
    try:
        with np.errstate(all="ignore"):  # as in the unused branch of a `where`
            yield
    except Exception as error:
        if hasattr(error, "blamed"):  # by a method that this one called
            raise
        place, text = location(method, error)
        cause = error.__cause__ if isinstance(error.__cause__, Untraceable) else error  # NumPy wraps ours
        message = str(cause) if isinstance(cause, ValueError | TypeError) else f"{type(cause).__name__}: {cause}"
        kind = TypeError if isinstance(cause, TypeError | AttributeError) else ValueError
        report: Any = kind(f"{place}: {message}" + (f"\n    {text}" if text else ""))
        report.blamed = True
        raise report from error
