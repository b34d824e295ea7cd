"""Which paths are drawn. A path depends on the seed, the purpose and its own number, and on nothing else.

The kernel makes Brownian noise from a key. Histories and a problem's own noise are drawn here, in
blocks that are keyed likewise.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from . import checks
from .checks import Array
from .model import Model
from .tracing.record import blaming

BLOCK_VALUES = 2**17  # numbers in a block: enough to make the cost of a call vanish
Draw = Callable[[np.random.Generator, int], Array]


def _digest(*key: Any) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()


def generator(*key: Any) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(int.from_bytes(_digest(*key), "little")))


class Draws(NamedTuple):
    """The random inputs of `count` consecutive paths."""

    key: tuple[int, int]
    first: int
    count: int  # type: ignore[assignment]
    paired: bool
    history: Array  # (1 or one per path or pair, points, state_dim)
    noise: Array | None  # (count, steps, noise_dim), or None for Brownian increments


def shaped_history(name: str, value: Any, paths: int, points: int, n: int) -> Array:
    """As `(paths or 1, points, n)`. NumPy's broadcasting comes first; then axes left out."""
    array = checks.real_array(name, value)
    readings = [array]
    if n == 1:
        readings.append(array[..., None])
    if array.shape == (paths, n) or (n == 1 and array.shape == (paths,)):
        readings.append(array.reshape(paths, 1, n))
    for reading in readings:
        shape = (1,) * (3 - reading.ndim) + reading.shape
        if len(shape) == 3 and all(size in (1, full) for size, full in zip(shape, (paths, points, n), strict=True)):
            return np.broadcast_to(reading, (shape[0], points, n))
    raise ValueError(
        f"{name} has shape {array.shape}, and must broadcast to (paths, times, state_dim) = ({paths}, {points}, {n}). "
        "To resample stored paths, use data[rng.integers(len(data), size=paths)]."
    )


def shaped_noise(name: str, value: Any, paths: int, model: Model) -> Array:
    array, shape = checks.real_array(name, value), (paths, model.steps, model.noises)
    if array.shape != shape and not (model.noises == 1 and array.shape == shape[:2]):
        raise ValueError(f"{name} has shape {array.shape}, and must be (paths, steps, noise_dim) = {shape}.")
    return array.reshape(shape)


class _Blocks:
    """An endless numbered sequence of draws, of which the latest block is kept."""

    def __init__(self, draw: Draw, shape: tuple[int, int], key: Any, dtype: Any) -> None:
        self.draw, self.key, self.dtype = draw, key, dtype
        self.size = 2 ** int(np.clip(np.log2(BLOCK_VALUES / (shape[0] * shape[1])), 4, 11))
        while self.size in shape:  # so that a result's axes cannot be mistaken for each other
            self.size += 1
        self.latest: tuple[int, Array] | None = None

    def block(self, index: int) -> Array:
        if self.latest is None or self.latest[0] != index:
            self.latest = index, np.ascontiguousarray(self.draw(generator(*self.key, index), self.size), self.dtype)
        return self.latest[1]

    def take(self, start: int, count: int) -> Array:
        blocks = range(start // self.size, (start + count - 1) // self.size + 1)
        parts = [self.block(b)[max(start - b * self.size, 0) : start + count - b * self.size] for b in blocks]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _draw_history(model: Model, rng: np.random.Generator, paths: int) -> Array:
    method, times = model.problem.history, np.arange(-model.history_steps, 1) * model.h
    with blaming(method):
        return shaped_history("the history", method(times, rng, paths), paths, len(times), model.n)


def fixed_history(model: Model) -> Array | None:
    """The history that all paths share, or None if it is random."""
    rng, paths = generator("probe"), next(p for p in (5, 6, 7) if p not in (model.n, model.history_steps + 1))
    history = _draw_history(model, rng, paths)
    if rng.random() == generator("probe").random() and np.all(history == history[0]):
        return history[:1]
    if len(history) == 1:
        with blaming(model.problem.history):
            raise ValueError("it draws one history for all paths. Draw one for each, with `paths` as the first axis.")
    return None


class Sampler:
    """The paths for one seed and purpose. Given `history` or `noise` arrays take the place of draws."""

    def __init__(
        self, model: Model, seed: int, purpose: str, dtype: Any, *,
        paired: bool = False, history: Array | None = None, noise: Array | None = None,
    ) -> None:  # fmt: skip
        self.model, self.key, self.dtype = model, (seed, purpose), dtype
        self.paired = paired and model.problem.noise is None and noise is None
        history = fixed_history(model) if history is None else history
        self.history = None if history is None else np.ascontiguousarray(history, dtype)
        self.noise = noise
        points = model.history_steps + 1
        self._histories = _Blocks(partial(_draw_history, model), (points, model.n), (*self.key, "history"), dtype)
        self._noises = _Blocks(self._draw_noise, (model.steps, model.noises), (*self.key, "noise"), dtype)

    def _draw_noise(self, rng: np.random.Generator, paths: int) -> Array:
        method = self.model.problem.noise
        with blaming(method):
            return shaped_noise("the noise", method(rng, paths), paths, self.model)

    def draws(self, first: int, count: int, iteration: int = 0, batch: int = 0) -> Draws:
        """Paths `first` to `first + count` of an iteration, in a run of `batch` paths for each."""
        shift, history, noise = int(self.paired), self.history, self.noise
        if history is None:
            start = iteration * ((batch + shift) >> shift) + (first >> shift)
            history = self._histories.take(start, (count + shift) >> shift)
        elif len(history) > 1:
            history = history[first : first + count]
        if noise is not None:
            noise = np.ascontiguousarray(noise[first : first + count], self.dtype)
        elif self.model.problem.noise is not None:
            noise = self._noises.take(iteration * batch + first, count)
        key = struct.unpack("<II8x", _digest(*self.key, iteration))
        return Draws(key, first, count, self.paired, history, noise)
