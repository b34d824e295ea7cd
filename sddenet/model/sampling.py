"""Which paths are drawn. A path depends on the seed, the purpose and its own number, and on nothing else.

The kernel makes Brownian noise from a key. Histories, parameters and a problem's own noise are drawn here, in
blocks that are keyed likewise: by the method itself, or for training, by the program of its law.
Where members interact, all that is said of paths holds for whole populations.
"""

from __future__ import annotations

import copy
import hashlib
import math
import struct
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.support.errors import blaming
from sddenet.tracing.draws.program import Program, counted_numbers

from .drawing import calling, check_time_axis, draw_history, times_to_zero, unlike
from .family import Family
from .independence import check_independence
from .laws import law_of, law_of_parameters
from .sources import Call
from .traced import Model

BLOCK_VALUES = 2**17  # numbers in a block: enough to make the cost of a call vanish
KEPT_VALUES = 2**20  # in the blocks that are kept, so that several policies can run on one draw
EVEN_GROUP = 128  # paths that count as one draw. Parts of one lattice offset each other, so errors are overstated
KEYED_PATHS = 2**20  # even ones that share a key
COUNTED_PATHS = 2**30  # that share the key of their traced draws
EXAMINED_VALUES = 2**16  # of a population whose first member's draws are checked for independence
BlockDraw = Callable[[np.random.Generator, range], Array]  # for the paths with these numbers


def _digest(*key: Any) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()


def generator(*key: Any) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(int.from_bytes(_digest(*key), "little")))


@lru_cache(16, typed=True)  # thousands of iterations in a row ask for the same
def _kernel_key(*key: Any) -> tuple[int, int]:
    return struct.unpack("<II8x", _digest(*key))


class Draws(NamedTuple):
    """The random inputs of `count` consecutive paths."""

    key: tuple[int, int]
    first: int  # counted in populations
    count: int  # type: ignore[assignment]
    paired: bool
    history: Array  # (1 or one per path or pair, points, state_dim)
    noise: Array | None  # (count, steps, noise_dim), or None for Brownian increments
    even: bool = False
    parameters: Array | None = None  # (1 or one per path or pair, values), if any vary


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


class Drawer(NamedTuple):
    """Where traced laws are run. All give the same numbers, up to rounding in float64."""

    xp: Any
    run: Callable[[Program, tuple[int, int], range], Any]  # (a law, a key, paths) -> (paths, size)
    values: int  # in a block, at most
    paths: int  # likewise


def _run_in_numpy(law: Program, key: tuple[int, int], paths: range) -> Array:
    return law.run(partial(counted_numbers, key, paths), len(paths))


NUMPY = Drawer(np, _run_in_numpy, 2**14, 2**11)  # for a reader that has no engine


class _Blocks:
    """An endless numbered sequence of draws, of which only the latest blocks and those to come are kept.

    `drawn` gives a block from its number, and is `safe` if several threads may call it at once.
    """

    def __init__(self, drawn: Callable[[int], Any], size: int, kept: int, safe: bool, xp: Any = np) -> None:
        self._drawn, self.size, self.kept, self.safe, self.xp = drawn, size, kept, safe, xp
        self.latest: dict[int, Array] = {}
        self.coming: tuple[int, Future[Array]] | None = None
        self.sent: dict[int, Future[tuple[Any, Array | None]]] = {}
        self.used = 0

    def fresh(self, paths: range) -> Array:
        """Without a look at those that are kept, so that any thread may ask."""
        blocks = range(paths.start // self.size, (paths.stop - 1) // self.size + 1)
        return np.concatenate([self._drawn(index) for index in blocks])[paths.start % self.size :][: len(paths)]

    def _sent(self, index: int, prefetch: Prefetch, keep: bool) -> tuple[Any, Array | None]:
        """With the host's copy if that is to be kept, for an engine on the CPU that runs the same paths."""
        block = self.latest.get(index)
        block = self._drawn(index) if block is None else block
        return prefetch.send(block), block if keep else None

    def _block(self, index: int, spare: Executor | None, again: bool) -> Array:
        """While blocks are taken in order, a `spare` thread draws the next, if the method is safe for that."""
        if index not in self.latest:
            if index in self.sent and (kept := self.sent[index].result()[1]) is not None:
                return kept
            coming, self.coming = self.coming, None
            if spare and self.safe and index - 1 in self.latest:
                with suppress(RuntimeError):  # no new work once the main thread has ended
                    self.coming = index + 1, spare.submit(self._drawn, index + 1)
            while len(self.latest) >= (self.kept if again else 1):
                del self.latest[next(iter(self.latest))]
            self.latest[index] = coming[1].result() if coming and coming[0] == index else self._drawn(index)
        return self.latest[index]

    def _prefetched(self, blocks: range, prefetch: Prefetch, again: bool) -> list[Any]:
        """The lead grows with use, so that a short job wastes little."""
        if any(index not in self.sent for index in blocks) or min(self.sent) != blocks.start:
            pool = prefetch.all_threads if self.safe else prefetch.one_thread
            wanted = range(blocks.start, blocks.stop + min(self.used, max(prefetch.ahead, len(blocks))))
            self.used, before, keep = self.used + len(blocks), self.sent, again and len(blocks) <= self.kept
            self.sent = {
                index: before.pop(index) if index in before else pool.submit(self._sent, index, prefetch, keep)
                for index in wanted
            }
            for unwanted in before.values():
                unwanted.cancel()
        return [self.sent[index].result()[0] for index in blocks]

    def take(self, start: int, count: int, prefetch: Prefetch | None, spare: Executor | None, again: bool) -> Any:
        """`again` says that these draws may be asked for again, as a training batch's never are."""
        index, offset = divmod(start, self.size)
        if offset + count <= self.size and not prefetch:
            return self._block(index, spare, again)[offset : offset + count]
        blocks = range(index, (start + count - 1) // self.size + 1)
        whole = (
            self._prefetched(blocks, prefetch, again)
            if prefetch
            else [self._block(index, spare, again) for index in blocks]
        )
        parts = [
            block[max(start - index * self.size, 0) : start + count - index * self.size]
            for index, block in zip(blocks, whole, strict=True)
        ]
        return parts[0] if len(parts) == 1 else (prefetch.xp if prefetch else self.xp).concatenate(parts)


class _Sequence:
    """The draws of a `method`: those of its `law` if it has one, and otherwise those of calls to `draw`.

    `check` refuses a block of the law's that a call would have refused.
    """

    def __init__(
        self, method: Any, draw: BlockDraw, law: Program | None, check: Callable[[Any], None],
        shape: tuple[int, ...], key: tuple[int, str, str], dtype: Any, unit: int,
    ) -> None:  # fmt: skip
        self.law, self.check, self.shape, self.key, self.dtype = law, check, shape, key, dtype
        size, sides = 2 ** int(np.clip(np.log2(BLOCK_VALUES / math.prod(shape)), 4, 11)), (1, *shape)[-2:]
        size = unlike(-(-size // unit) * unit, *sides, stride=unit)

        def called(index: int) -> Array:
            return np.ascontiguousarray(draw(generator(*key, index), range(index * size, (index + 1) * size)), dtype)

        kept = max(KEPT_VALUES // (size * math.prod(shape)), 1)
        self.called, self._traced = (
            _Blocks(called, size, kept, getattr(method, "thread_safe", False)),
            dict[Any, _Blocks](),
        )

    def blocks(self, drawer: Drawer = NUMPY) -> _Blocks:
        """Each drawer has its own, so that a path's last bits do not depend on who asked first."""
        if (law := self.law) is None:
            return self.called
        if drawer not in self._traced:
            size, check = min(2 ** max(int(np.log2(drawer.values / law.size)), 4), drawer.paths), self.check
            (seed, purpose, _), shape, dtype = self.key, self.shape, self.dtype

            def traced(index: int) -> Any:
                stretch, first = divmod(index * size, COUNTED_PATHS)
                values = drawer.run(law, _kernel_key(seed, purpose, "laws", stretch), range(first, first + size))
                check(values)
                return values.astype(dtype, order="C", copy=False).reshape(size, *shape)

            kept = max(max(KEPT_VALUES, 8 * drawer.values) // (size * law.size), 1)
            self._traced[drawer] = _Blocks(traced, size, kept, True, drawer.xp)
        return self._traced[drawer]

    def take(self, start: int, count: int, supply: Supply, again: bool) -> Any:
        return self.blocks(supply.drawer).take(start, count, None if self.law else supply.prefetch, supply.spare, again)


class _Held(NamedTuple):
    """In place of a sequence: those of its draws that have been taken, from number `start` on."""

    start: int
    rows: Any

    def take(self, start: int, count: int, supply: Supply, again: bool) -> Any:
        return self.rows[start - self.start :][:count]


class Supply(NamedTuple):
    """How an engine gets its draws."""

    drawer: Drawer = NUMPY
    prefetch: Prefetch | None = None  # of those that NumPy draws, if not on the calling thread
    spare: Executor | None = None  # a thread that may draw a block ahead, without that


PLAIN = Supply()


def _check_finite(method: Any, name: str, values: Any) -> None:
    """On a GPU, asking would stall every step. There such a path's batch is skipped, as any that is not finite."""
    if isinstance(values, np.ndarray) and not np.isfinite(values).all():
        with blaming(method):
            checks.real_array(name, values)


def _check_parameters(family: Family, values: Any) -> None:
    for parameter in family.drawn:
        _check_finite(parameter.law, "its result", values[:, family.columns[parameter]])
    if any(parameter.assumptions for parameter in family.drawn):
        family.check_assumptions(family.split(values if isinstance(values, np.ndarray) else values.get()))


def _history(model: Model, method: Any, rng: np.random.Generator, paths: int) -> Array:
    return draw_history(method, times_to_zero(model.history_steps, model.h), model.n, rng, paths)


def _noise(model: Model, method: Any, rng: np.random.Generator, paths: int) -> Array:
    """A stationary problem's run may be longer than one draw, and is then made of several."""
    steps = model.stated_steps
    with calling(method):
        pieces = [
            shaped_noise("the noise", method(rng, paths), paths, model, steps) for _ in range(0, model.steps, steps)
        ]
    return (pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1))[:, : model.steps]


def _source(model: Model, name: str) -> tuple[Call, tuple[int, int]]:
    """How the method `name` is called, and the shape of a path's draw."""
    if name == "history":
        return partial(_history, model), (model.history_steps + 1, model.n)
    return partial(_noise, model), (model.steps, model.noises)


def fixed_history(model: Model) -> Array | None:
    """The history that all paths share, or None if it is random."""
    if model.sources.by_path("history", *_source(model, "history")):
        return None
    rng, paths = generator("probe"), unlike(5, model.n, model.history_steps + 1)
    history = _history(model, model.sources.history, rng, paths)
    if rng.random() == generator("probe").random() and np.all(history == history[0]):
        return history[:1] if model.population == 1 or len(history) == 1 else None
    if len(history) == 1:
        with blaming(model.problem.history):
            raise ValueError("it draws one history for all paths. Draw one for each, with `paths` as the first axis.")
    return None


def has_random_history(model: Model) -> bool:
    return fixed_history(model.original) is None


def _check_draws(model: Model, name: str) -> None:
    """Examine the problem's `history` or `noise`, once for each model. A population's members may share draws."""
    method, (call, shape), size = model.sources.typical(name), _source(model, name), model.population
    if method is None or name in model.examined or not model.problem._checked or model.is_default(name):
        return
    if name == "history":
        check_time_axis(model.sources.history, times_to_zero(model.history_steps, model.h), model.n)
    if size == 1 or size * math.prod(shape) <= EXAMINED_VALUES:
        check_independence(method, lambda rng, paths: call(method, rng, paths * size)[::size], shape)
    model.examined.add(name)


class Sampler:
    """The paths for one seed and purpose. Given `history` or `noise` arrays take the place of draws.

    `even` Brownian paths are not independent: see `kernels.rollout.lattice`. In a population only the common noise is.
    They are for training, and so by default are `traced` draws, which follow the methods' laws without calling them.
    Whatever is reported to the user comes from the methods themselves.
    """

    def __init__(
        self, model: Model, seed: int, purpose: str, dtype: Any, *,
        paired: bool = False, even: bool = False, history: Array | None = None, noise: Array | None = None,
        traced: bool | None = None,
    ) -> None:  # fmt: skip
        model = model.original
        self.model, self.key, self.dtype, self.population = model, (seed, purpose), dtype, model.population
        self.paired = paired and model.problem.noise is None and noise is None
        self.even = even and model.problem.noise is None and noise is None
        self.given_history = history is not None
        if history is None:
            history = fixed_history(model)
            _check_draws(model, "history")
        if noise is None:
            _check_draws(model, "noise")
        self.history = None if history is None else np.ascontiguousarray(history, dtype)
        self.noise, family = noise, model.family
        self.traced = model.problem._checked and (even if traced is None else traced)
        law = law_of_parameters(model.sources) if self.traced and family.drawn else None
        size = family.size if law else sum(one.samples.shape[1] for one in family.drawn) or 1
        self._parameters = _Sequence(
            None, lambda rng, paths: family.draw(rng, len(paths)), law, partial(_check_parameters, family), (size,),
            (*self.key, "parameters"), float, self.population,
        )  # fmt: skip
        self._histories = self._sequence("history", history is None)
        self._noises = self._sequence("noise", noise is None and model.problem.noise is not None)

    def _sequence(self, name: str, used: bool) -> _Sequence:
        sources, (call, shape), parameters = self.model.sources, _source(self.model, name), self._parameters.blocks()
        method, by_path = sources.typical(name), sources.by_path(name, call, shape) if used else None

        def draw(rng: np.random.Generator, paths: range) -> Array:
            drawn = by_path(rng, parameters.fresh(paths)) if by_path else call(method, rng, len(paths))
            return np.broadcast_to(drawn, (len(paths), *shape))

        law = law_of(sources, name, call, shape) if used and self.traced else None
        check = partial(_check_finite, method, f"the {name}")
        return _Sequence(method, draw, law, check, shape, (*self.key, name), self.dtype, self.population)

    @property
    def laws(self) -> dict[str, Program]:
        """Those that are traced, by name."""
        return {one.key[-1]: one.law for one in (self._parameters, self._histories, self._noises) if one.law}

    @property
    def unit(self) -> int:
        """Paths that no launch and no rank may part."""
        return self.bundle if self.population > 1 else 1

    def whole(self, paths: int, fewest: int = 1) -> int:
        """A number of paths, rounded up to at least the `fewest` units of a population."""
        return max(-(-paths // self.unit), fewest) * self.unit if self.population > 1 else paths

    @property
    def bundle(self) -> int:
        """Consecutive paths that are bound to each other, as a pair or a population."""
        return (1 + self.paired) * self.population

    @property
    def group(self) -> int:
        """Those that count as one independent draw."""
        return EVEN_GROUP if self.even and self.population == 1 else self.bundle

    @property
    def kept_paths(self) -> int:
        """That can be drawn again at no cost, if they were the last. They are whole pairs."""
        drawn = [self._histories] * (self.history is None) + [self._noises] * (self.model.problem.noise is not None)
        pair = 2 * self.population
        return (
            max(min([limits.PATHS, *(max(one.called.kept - 2, 1) * one.called.size for one in drawn)]) // pair, 1)
            * pair
        )

    def _drawn_rows(self, first: int, count: int, iteration: int, batch: int) -> tuple[int, int]:
        """The start and the count of these paths' histories or parameters, which a pair shares."""
        shift, size = int(self.paired), self.population
        start = iteration * ((batch // size + shift) >> shift) + (first // size >> shift)
        return start * size, ((count // size + shift) >> shift) * size

    def parameters(self, first: int, count: int, iteration: int = 0, batch: int = 0, drawer: Drawer = NUMPY) -> Any:
        """As `Draws` holds them."""
        if not self.model.family.drawn:
            return self.model.family.typical[None] if self.model.family.size else None
        return self._parameters.take(*self._drawn_rows(first, count, iteration, batch), Supply(drawer), not batch)

    def holding(self, paths: range, supply: Supply) -> Sampler:
        """A copy for these paths alone. It has drawn them already, so its `draws` may be called on any thread."""
        draws, held = self.draws(paths.start, len(paths), supply=supply), copy.copy(self)
        start, _ = self._drawn_rows(paths.start, len(paths), 0, 0)
        vars(held).update(
            _histories=_Held(start, draws.history),
            _parameters=_Held(start, draws.parameters),
            _noises=_Held(paths.start, draws.noise),
        )
        return held

    def for_each_path(self, rows: Array, count: int, xp: Any = np) -> Array:
        """From rows that pairs, or all paths, share."""
        if len(rows) == 1 or not self.paired:
            return xp.broadcast_to(rows, (count, *rows.shape[1:]))
        return xp.repeat(rows.reshape(-1, self.population, *rows.shape[1:]), 2, axis=0).reshape(-1, *rows.shape[1:])[
            :count
        ]

    def draws(self, first: int, count: int, iteration: int = 0, batch: int = 0, supply: Supply = PLAIN) -> Draws:
        """Paths `first` to `first + count` of an iteration, in a run of `batch` paths for each: whole populations."""
        history, noise, size = self.history, self.noise, self.population
        count = -(-count // size) * size
        if history is None:
            history = self._histories.take(*self._drawn_rows(first, count, iteration, batch), supply, not batch)
        elif len(history) > 1:
            history = history[first : first + count]
        if noise is not None:
            noise = np.ascontiguousarray(noise[first : first + count], self.dtype)
        elif self.model.problem.noise is not None:
            noise = self._noises.take(iteration * batch + first, count, supply, not batch)
        parameters, first = self.parameters(first, count, iteration, batch, supply.drawer), first // size
        if self.even:  # iterations that follow each other share a lattice, so that their sum is even too
            stride = batch // size + batch // size % 2
            iteration, earlier = divmod(iteration, max(KEYED_PATHS // max(stride, 1), 1))
            first += earlier * stride
        return Draws(
            _kernel_key(*self.key, iteration), first, count, self.paired, history, noise, self.even, parameters
        )
