"""The sets that controls lie in. Each turns a policy's *request* into a member, and leaves a member as it is."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.tracing.slopes import without_slope

MOST_CHOICES = 1_000
ROUNDING = 1e-12  # of a sum of bounds


class Room(NamedTuple):
    """Traced bounds that move, within the set's fixed ones. Rounding may cross them by `slack`."""

    low: Any
    high: Any
    slack: Any


class Projected(NamedTuple):
    control: Any
    empty: Any = None  # whether the room holds no member
    runner_up: Any = None  # of a choice
    lead: Any = None  # how far the request is from falling to the runner-up


def _numbers(name: str, given: Any, default: float) -> Array:
    try:
        numbers = np.array([default if item is None else item for item in np.ravel(np.array(given, object))], float)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, or one for each control, not {given!r}.") from None
    if np.isnan(numbers).any() or not numbers.size:
        raise ValueError(f"{name} must be a number, or one for each control, not {given!r}.")
    return numbers


def _set_bounds(part: Any, size: int | None, low: float, high: float) -> tuple[Array, Array]:
    """Store a new set's bounds as tuples, with the defaults in place of None."""
    name = type(part).__name__
    sides = _numbers(f"{name}'s low", part.low, low), _numbers(f"{name}'s high", part.high, high)
    size = size or max(map(len, sides))
    if any(len(side) not in (1, size) for side in sides):
        raise ValueError(f"{name} has {len(sides[0])} lows and {len(sides[1])} highs, for {size} controls.")
    lows, highs = (np.broadcast_to(side, size) for side in sides)
    if (lows > highs).any() or (lows == math.inf).any() or (highs == -math.inf).any():
        raise ValueError(f"{name} leaves no value between {lows} and {highs}.")
    vars(part).update(low=tuple(lows.tolist()), high=tuple(highs.tolist()))
    return lows, highs


class ControlSet:
    kind: ClassVar[str]  # its name in files

    def bounds(self) -> tuple[Array, Array]:
        """The smallest box that holds it, within which requests lie."""
        raise NotImplementedError

    def within(self, low: Array, high: Array) -> ControlSet:
        """Its part between these fixed bounds."""
        raise NotImplementedError

    def project(self, request: Any, room: Room | None) -> Projected:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return len(self.bounds()[0])

    def settings(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}  # type: ignore[call-overload]


class _Boxed(ControlSet):
    low: Any
    high: Any

    def bounds(self) -> tuple[Array, Array]:
        return np.array(self.low), np.array(self.high)

    def within(self, low: Array, high: Array) -> ControlSet:
        return replace(self, low=np.maximum(self.low, low), high=np.minimum(self.high, high))  # type: ignore[type-var]


def _crossed(room: Room) -> Any:
    return np.any(without_slope(room.low - room.high) > room.slack)


def _clipped(value: Any, room: Room) -> Any:
    """Where rounding has crossed the bounds, the low one holds."""
    return np.maximum(np.minimum(value, room.high), room.low)


@dataclass(frozen=True)
class Interval(_Boxed):
    """A control from `low` to `high`, or several if these are lists. None or infinity is no bound."""

    low: Any = None
    high: Any = None
    kind = "interval"

    def __post_init__(self) -> None:
        _set_bounds(self, None, -math.inf, math.inf)

    def project(self, request: Any, room: Room | None) -> Projected:
        return Projected(request) if room is None else Projected(_clipped(request, room), _crossed(room))


@dataclass(frozen=True)
class Simplex(_Boxed):
    """`n` shares that add up to one, each from `low` to `high`. A request is scaled to that sum."""

    n: int
    low: Any = 0.0
    high: Any = 1.0
    kind = "simplex"

    def __post_init__(self) -> None:
        vars(self)["n"] = checks.whole("Simplex's n", self.n, 1, limits.DIMENSION)
        low, high = _set_bounds(self, self.n, 0.0, 1.0)
        if not np.isfinite([low, high]).all() or low.sum() > 1 + ROUNDING or high.sum() < 1 - ROUNDING:
            raise ValueError(f"Simplex needs finite bounds between which shares can add up to 1, not {low} to {high}.")

    def project(self, request: Any, room: Room | None) -> Projected:
        low, high = self.bounds()
        free = 1 - low.sum()
        shares = low + free * _proportions(request - low)
        if room is None and np.all(high >= low + free):
            return Projected(np.minimum(shares, high))
        fixed, room = room is None, room or Room(low, high, 0.0)
        # What the bounds cut off is spread over the shares, in proportion to the room that each has left.
        inside = _clipped(shares, room)
        missing = 1 - np.sum(inside)
        left = np.where(without_slope(missing) > 0, room.high - inside, inside - room.low)
        control = _clipped(inside + missing * _proportions(left), room)
        if fixed:
            return Projected(control)
        return Projected(control, _crossed(room) | (abs(without_slope(np.sum(control)) - 1) > np.sum(room.slack)))


def _proportions(amounts: Any) -> Any:
    total = np.sum(amounts)
    return np.where(without_slope(total) == 0, 1 / amounts.size, amounts / total)


@dataclass(frozen=True)
class Choice(ControlSet):
    """One of the `values`: numbers, or rows of several controls. A request becomes the nearest."""

    values: Any
    kind = "choice"

    def __post_init__(self) -> None:
        if isinstance(self.values, set | frozenset):
            vars(self)["values"] = sorted(self.values)
        if isinstance(self.values, range) and len(self.values) > MOST_CHOICES:
            vars(self)["values"] = self.values[: MOST_CHOICES + 1]  # enough to refuse it
        values = checks.real_array("Choice's values", self.values)
        if values.ndim not in (1, 2) or not values.size:
            raise ValueError(f"Choice takes a list of numbers, or of rows, such as [0, 1], not {self.values!r}.")
        if len(values) > MOST_CHOICES:
            raise ValueError(
                f"Choice takes up to {MOST_CHOICES:,} values. Use an Interval, and np.rint on the control."
            )
        vars(self)["values"] = tuple(dict.fromkeys(map(tuple, values.reshape(len(values), -1).tolist())))

    def bounds(self) -> tuple[Array, Array]:
        return np.min(self.values, axis=0), np.max(self.values, axis=0)

    def within(self, low: Array, high: Array) -> ControlSet:
        values = np.array(self.values)
        inside = ((values >= low) & (values <= high)).all(axis=1)
        if not inside.any():
            raise ValueError(f"None of Choice's values lies between {low} and {high}.")
        return Choice(values[inside])

    def project(self, request: Any, room: Room | None) -> Projected:
        values, asked = np.array(self.values), without_slope(request)
        distances = np.sum((asked - values) ** 2, axis=1)
        if room is not None:
            low, high = without_slope(room.low - room.slack), without_slope(room.high + room.slack)
            distances = np.where(np.all((values >= low) & (values <= high), axis=1), distances, np.inf)
        nearest = _first_least(distances)
        control = _row(values, nearest) + 0 * asked  # a request that is NaN stays so
        others = np.where(nearest, np.inf, distances)
        runner_up = np.where(np.min(others) < np.inf, _row(values, _first_least(others)), control)
        apart = control - runner_up
        lead = np.sum((request - (control + runner_up) / 2) * apart) / np.sqrt(np.sum(apart**2))
        lead = np.where(np.min(others) < np.inf, lead, np.inf)
        return Projected(control, None if room is None else np.min(distances) == np.inf, runner_up, lead)


def _first_least(distances: Any) -> Any:
    """True at the first of the smallest, and nowhere else."""
    places = np.arange(distances.size)
    return places == np.min(np.where(distances == np.min(distances), places, distances.size))


def _row(values: Array, chosen: Any) -> Any:
    return np.sum(np.where(chosen[:, None], values, 0.0), axis=0)


SETS: dict[str, Any] = {kind.kind: kind for kind in (Interval, Simplex, Choice)}


def as_parts(given: Any) -> tuple[ControlSet, ...]:
    return tuple(given) if isinstance(given, list | tuple) else (given,)


def is_control_set(given: Any) -> bool:
    return bool(as_parts(given)) and all(isinstance(part, ControlSet) for part in as_parts(given))


def set_from(settings: dict[str, Any]) -> ControlSet:
    """The inverse of `settings`."""
    arguments = dict(settings)
    part: ControlSet = SETS[checks.choice("control set", arguments.pop("kind"), SETS)](**arguments)
    return part
