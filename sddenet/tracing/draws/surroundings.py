"""A copy of a method whose arrays can be indexed by traced values, and filled in with them.

NumPy asks an index for its number, and lets nothing step in. So the copy finds stand-ins wherever the method would
find an array, NumPy or a function of the user's: among its globals, in its closure and on `self`. Nothing of the
original is changed.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from sddenet.support.errors import Untraceable, is_users
from sddenet.tracing.array import Traced, lift

from .functions import Stored

LONGEST_LIST = 1000  # that is searched for arrays


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _converted(convert: Callable[..., Any], value: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(value, Traced):
        return convert(value, *args, **options).view(Stored)
    value = value.copy() if convert is np.array else value
    return value.astype(dtype) if (dtype := options.get("dtype", args[0] if args else None)) else value


def _fillable(create: Callable[..., Any], *args: Any, **options: Any) -> Any:
    array = create(*args, **options)
    return lift(array) if array.dtype == float else array


class _NumPy:
    def __init__(self, filling: bool) -> None:
        for name in "array", "asarray", "ascontiguousarray":
            setattr(self, name, partial(_converted, getattr(np, name)))
        for name in ("zeros", "ones", "full", "tile") * filling:
            setattr(self, name, partial(_fillable, getattr(np, name)))
        if filling:
            self.empty = self.zeros

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def _owner(real: Any, stand_in: Callable[[Any], Any]) -> Any:
    class Owner:
        def __getattribute__(self, name: str) -> Any:
            return stand_in(getattr(real, name))  # with `__class__`, which lets `super()` through

        def __setattr__(self, name: str, value: Any) -> None:
            raise Untraceable(f"it keeps state in `{name}`.")

    return Owner()


class Surroundings:
    """Call it on a value for the stand-in. `varying` gives that of a parameter which varies.

    With `filling`, np.zeros and its like make traced arrays, which fewer functions accept.
    """

    def __init__(self, filling: bool, varying: Callable[[Traced], Traced]) -> None:
        self._numpy, self._varying = _NumPy(filling), varying
        self._functions: dict[Any, Any] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Traced):
            return self._varying(value)
        if kind in (np.ndarray, np.memmap) and value.dtype.kind in "biuf":
            view = value.view(Stored)
            view.flags.writeable = False
            return view
        if kind is types.MethodType and self._is_copied(value.__func__):
            return types.MethodType(self(value.__func__), _owner(value.__self__, self))
        if self._is_copied(value):
            return self._functions.get(value) or self._copy(value)
        if kind in (list, tuple, dict):
            if len(value) > LONGEST_LIST:
                return kind(value)
            return {key: self(item) for key, item in value.items()} if kind is dict else kind(map(self, value))
        return self._numpy if value is np else value

    @staticmethod
    def _is_copied(function: Any) -> bool:
        return type(function) is types.FunctionType and (
            is_users(function.__code__.co_filename) or str(function.__module__).startswith("sddenet.problems.")
        )

    def _copy(self, function: Any) -> Any:
        """It is known before it is filled in, as it may call itself."""
        scope, cells = dict(function.__globals__), tuple(types.CellType() for _ in function.__closure__ or ())
        copy = self._functions[function] = types.FunctionType(function.__code__, scope, closure=cells)
        scope.update({name: self(scope[name]) for name in _names(function.__code__) if name in scope})
        copy.__defaults__, copy.__kwdefaults__ = self(function.__defaults__), self(function.__kwdefaults__)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                cell.cell_contents = self(original.cell_contents)
        return copy
