"""Which paths are drawn. A path depends on the seed, the purpose and its own number, and on nothing else.

The kernel makes Brownian noise from a key. Histories and a problem's own noise are drawn here, in
blocks that are keyed likewise.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.support.errors import blaming

from .drawing import Draw, calling, check_time_axis, draw_history, times_to_zero, unlike
from .independence import check_independence
from .traced import Model

BLOCK_VALUES = 2**17  # numbers in a block: enough to make the cost of a call vanish
KEPT_VALUES = 2**20  # in the blocks that are kept, so that several policies can run on one draw
EVEN_GROUP = 128  # paths that count as one draw. Parts of one lattice offset each other, so errors are overstated
KEYED_PATHS = 2**20  # even ones that share a key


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
    even: bool = False


def shaped_noise(name: str, value: Any, paths: int, model: Model, steps: int | None = None) -> Array:
    array, shape = checks.real_array(name, value), (paths, steps or model.steps, model.noises)
    if array.shape != shape and not (model.noises == 1 and array.shape == shape[:2]):
        raise ValueError(f"{name} has shape {array.shape}, and must be (paths, steps, noise_dim) = {shape}.")
    return array.reshape(shape)


class Prefetch(NamedTuple):
    """How an engine that is faster than NumPy gets its blocks: drawn ahead on other threads, and sent to it there."""

    xp: Any
    send: Callable[[Array], Any]
    one_thread: Executor
    all_threads: Executor  # for methods that are marked as thread-safe
    ahead: int  # blocks, at most


class _Blocks:
    """An endless numbered sequence of draws, of which only the latest blocks and those to come are kept."""

    def __init__(self, method: Any, draw: Draw, shape: tuple[int, int], key: Any, dtype: Any) -> None:
        self.draw, self.key, self.dtype, self.safe = draw, key, dtype, getattr(method, "thread_safe", False)
        self.size = unlike(2 ** int(np.clip(np.log2(BLOCK_VALUES / (shape[0] * shape[1])), 4, 11)), *shape)
        self.kept = max(KEPT_VALUES // (self.size * shape[0] * shape[1]), 1)
        self.latest: dict[int, Array] = {}
        self.coming: tuple[int, Future[Array]] | None = None
        self.sent: dict[int, Future[Any]] = {}
        self.used = 0

    def _drawn(self, index: int) -> Array:
        return np.ascontiguousarray(self.draw(generator(*self.key, index), self.size), self.dtype)

    def _sent(self, index: int, prefetch: Prefetch) -> Any:
        return prefetch.send(self._drawn(index))

    def _block(self, index: int, spare: Executor | None, again: bool) -> Array:
        """While blocks are taken in order, a `spare` thread draws the next, if the method is safe for that."""
        if index not in self.latest:
            coming, self.coming = self.coming, None
            if spare and self.safe and index - 1 in self.latest:
                with suppress(RuntimeError):  # no new work once the main thread has ended
                    self.coming = index + 1, spare.submit(self._drawn, index + 1)
            while len(self.latest) >= (self.kept if again else 1):
                del self.latest[next(iter(self.latest))]
            self.latest[index] = coming[1].result() if coming and coming[0] == index else self._drawn(index)
        return self.latest[index]

    def _prefetched(self, blocks: range, prefetch: Prefetch) -> list[Any]:
        """The lead grows with use, so that a short job wastes little."""
        if any(index not in self.sent for index in blocks) or min(self.sent) != blocks.start:
            pool = prefetch.all_threads if self.safe else prefetch.one_thread
            wanted = range(blocks.start, blocks.stop + min(self.used, max(prefetch.ahead, len(blocks))))
            self.used, before = self.used + len(blocks), self.sent
            self.sent = {
                index: before.pop(index) if index in before else pool.submit(self._sent, index, prefetch)
                for index in wanted
            }
            for unwanted in before.values():
                unwanted.cancel()
        return [self.sent[index].result() for index in blocks]

    def take(self, start: int, count: int, prefetch: Prefetch | None, spare: Executor | None, again: bool) -> Any:
        """`again` says that these draws may be asked for again, as a training batch's never are."""
        blocks = range(start // self.size, (start + count - 1) // self.size + 1)
        whole = (
            self._prefetched(blocks, prefetch) if prefetch else [self._block(index, spare, again) for index in blocks]
        )
        parts = [
            block[max(start - index * self.size, 0) : start + count - index * self.size]
            for index, block in zip(blocks, whole, strict=True)
        ]
        return parts[0] if len(parts) == 1 else (prefetch.xp if prefetch else np).concatenate(parts)


def _draw_history(model: Model, rng: np.random.Generator, paths: int) -> Array:
    return draw_history(model.problem.history, times_to_zero(model.history_steps, model.h), model.n, rng, paths)


def _draw_noise(model: Model, rng: np.random.Generator, paths: int) -> Array:
    """A stationary problem's run may be longer than one draw, and is then made of several."""
    method, steps = model.problem.noise, model.stated_steps
    with calling(method):
        pieces = [
            shaped_noise("the noise", method(rng, paths), paths, model, steps) for _ in range(0, model.steps, steps)
        ]
    return (pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1))[:, : model.steps]


def fixed_history(model: Model) -> Array | None:
    """The history that all paths share, or None if it is random."""
    rng, paths = generator("probe"), unlike(5, model.n, model.history_steps + 1)
    history = _draw_history(model, rng, paths)
    if rng.random() == generator("probe").random() and np.all(history == history[0]):
        return history[:1]
    if len(history) == 1:
        with blaming(model.problem.history):
            raise ValueError("it draws one history for all paths. Draw one for each, with `paths` as the first axis.")
    return None


def has_random_history(model: Model) -> bool:
    return fixed_history(model.original) is None


def _check_draws(model: Model, name: str) -> None:
    """Examine the problem's `history` or `noise`, once for each model."""
    method = getattr(model.problem, name)
    if name in model.examined or not model.problem._checked or model.is_default(name):
        return
    if name == "history":
        check_time_axis(method, times_to_zero(model.history_steps, model.h), model.n)
        check_independence(method, partial(_draw_history, model), (model.history_steps + 1, model.n))
    else:
        check_independence(method, partial(_draw_noise, model), (model.steps, model.noises))
    model.examined.add(name)


class Sampler:
    """The paths for one seed and purpose. Given `history` or `noise` arrays take the place of draws.

    `even` Brownian paths are not independent: see `kernels.rollout.lattice`.
    """

    def __init__(
        self, model: Model, seed: int, purpose: str, dtype: Any, *,
        paired: bool = False, even: bool = False, history: Array | None = None, noise: Array | None = None,
    ) -> None:  # fmt: skip
        model = model.original
        self.model, self.key, self.dtype = model, (seed, purpose), dtype
        self.paired = paired and model.problem.noise is None and noise is None
        self.even = even and model.problem.noise is None and noise is None
        if history is None:
            history = fixed_history(model)
            _check_draws(model, "history")
        if noise is None:
            _check_draws(model, "noise")
        self.history = None if history is None else np.ascontiguousarray(history, dtype)
        self.noise = noise
        problem, shapes = model.problem, ((model.history_steps + 1, model.n), (model.steps, model.noises))
        self._histories = _Blocks(
            problem.history, partial(_draw_history, model), shapes[0], (*self.key, "history"), dtype
        )
        self._noises = _Blocks(problem.noise, partial(_draw_noise, model), shapes[1], (*self.key, "noise"), dtype)

    @property
    def group(self) -> int:
        """Consecutive paths that count as one independent draw."""
        return EVEN_GROUP if self.even else 1 + self.paired

    @property
    def kept_paths(self) -> int:
        """That can be drawn again at no cost, if they were the last. An even number."""
        drawn = [self._histories] * (self.history is None) + [self._noises] * (self.model.problem.noise is not None)
        return min([limits.PATHS, *(max(blocks.kept - 2, 1) * blocks.size // 2 * 2 for blocks in drawn)])

    def draws(
        self, first: int, count: int, iteration: int = 0, batch: int = 0, prefetch: Prefetch | None = None,
        spare: Executor | None = None,
    ) -> Draws:  # fmt: skip
        """Paths `first` to `first + count` of an iteration, in a run of `batch` paths for each."""
        shift, history, noise = int(self.paired), self.history, self.noise
        if history is None:
            start = iteration * ((batch + shift) >> shift) + (first >> shift)
            history = self._histories.take(start, (count + shift) >> shift, prefetch, spare, not batch)
        elif len(history) > 1:
            history = history[first : first + count]
        if noise is not None:
            noise = np.ascontiguousarray(noise[first : first + count], self.dtype)
        elif self.model.problem.noise is not None:
            noise = self._noises.take(iteration * batch + first, count, prefetch, spare, not batch)
        if self.even:  # iterations that follow each other share a lattice, so that their sum is even too
            stride = batch + batch % 2
            iteration, earlier = divmod(iteration, max(KEYED_PATHS // max(stride, 1), 1))
            first += earlier * stride
        key = struct.unpack("<II8x", _digest(*self.key, iteration))
        return Draws(key, first, count, self.paired, history, noise, self.even)
