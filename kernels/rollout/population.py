"""Paths that interact through means. Their tiles advance together, one *phase* at a time.

A phase ends with a tile's rows of `out` in the *pool*, [row, path]. Each population's are averaged, and the next phase
starts with the averages in the same rows of `out`. A mean is its own adjoint, so the way back is no different.
"""

from typing import Any, NamedTuple

from sddenet.kernels.language.primitives import Rows, Word, features, gather, inline, like, struct_at, sync, where
from sddenet.kernels.layout import EVEN, GIVEN, GRAPH, LEG, LEG_SIZE, NOISE_SCALE, Job, Tile
from sddenet.kernels.targets import frame_at

from .lattice import load_even_noise
from .loop import (
    Function,
    Parts,
    end_adjoint,
    end_forward,
    frame_adjoint,
    frame_forward,
    own_paths,
    start_adjoint,
    start_forward,
)
from .noise import load_noise, path_normals
from .tracks import load_history


class Pool(NamedTuple):
    values: Rows  # this tile's part of the first row
    tiles: int  # in a row
    means: Rows  # [row, population]
    populations: int


@inline
def chain_count(members: int) -> int:
    """A power of two near the root."""
    chains = 1
    while chains * chains < members:
        chains *= 2
    return min(chains, members)


@inline
def average(mean: Rows, sums: Rows, values: Rows, members: int) -> None:
    """In an order that only the number of members decides: some interleaved chains, and then their `sums`."""
    chains = chain_count(members)
    for j in features(chains):
        total, i = values[j], j + chains
        while i < members:
            total, i = total + values[i], i + chains
        sums[j] = total
    sync()
    for _ in features(1):
        total = sums[0]
        for j in range(1, chains):
            total += sums[j]
        mean[0] = total / members


@inline
def _of_member(job: Job, member: Word) -> Any:
    """Populations are numbered as paths otherwise are, and each member draws with a key of its own."""
    key1 = like(member, job.key1) + member + 1
    return Job(
        job.key0, key1, job.first, job.count, job.paired, job.history_stride, job.source, job.risk, job.backward,
        job.recording,
    )  # fmt: skip


@inline
def _load_noise(tile: Tile, job: Job, given: Rows, population: Word, member: Word) -> None:
    """All increments are first the population's, and then each member replaces those that are not common."""
    plan, out = tile.plan, tile.paths[tile.plan.noise_path :]
    if plan.common and job.source == EVEN:
        load_even_noise(tile, job, population)
    elif plan.common:
        load_noise(tile, job, given, population * plan.population if job.source == GIVEN else population)
    sync()
    own, scale = plan.noises - plan.common, tile.reals[plan.numbers + NOISE_SCALE]
    count, start = plan.steps * own, (population * plan.population + member) * (plan.steps * plan.noises)
    for i in features((count + 1) // 2):
        row, next_row = 2 * i + 2 * i // own * plan.common, 2 * i + 1 + (2 * i + 1) // own * plan.common
        next_row = next_row if 2 * i + 1 < count else row
        if job.source == GIVEN:
            first, second = gather(given[row:], start), gather(given[next_row:], start)
        else:
            first, second = path_normals(_of_member(job, member), population, scale, i)
        out[next_row] = second
        out[row] = first


@inline
def _last_stage(tile: Tile, index: int) -> int:
    return int(struct_at(tile.ints[index:], GRAPH).last)


@inline
def run_phase(
    tile: Tile, tape: Any, job: Job, history: Rows, noise: Rows, start: int, program: Rows, phase: Any, pool: Pool,
    observe: Function, cell: Function, step: Function, terminal: Function,
) -> None:  # fmt: skip
    """For the tile whose first path is number `start` of the launch. The paths that only fill it take no adjoint."""
    plan, out = tile.plan, tile.scratch[tile.plan.out :]
    path, share = own_paths(tile, job, start)
    population = path // plan.population
    member = path - population * plan.population
    for i in features(phase.taken):
        mean = gather(pool.means[i * pool.populations :], population)
        out[i] = where(share == 0.0, 0.0, mean) if struct_at(program[phase.first :], LEG).backward else mean
    sync()
    own, observed = _of_member(job, member), _last_stage(tile, plan.observe)
    decided = observed + _last_stage(tile, plan.cell)
    parts, last = Parts(observed, decided, decided + _last_stage(tile, plan.step)), _last_stage(tile, plan.terminal)
    for index in range((phase.last - phase.first) // LEG_SIZE):
        leg = struct_at(program[phase.first + index * LEG_SIZE :], LEG)
        if leg.frame < 0 and leg.backward:
            start_adjoint(tile, tape, cell)
        elif leg.frame < 0:
            load_history(tile, job, history, (population >> job.paired) * plan.population + member)
            _load_noise(tile, job, noise, population, member)
            sync()
            start_forward(tile, own, frame_at(tile, tape, 0), population, cell)
        elif leg.frame == plan.warm + plan.steps and leg.backward:
            end_adjoint(tile, tape, share, leg.part, last, terminal)
        elif leg.frame == plan.warm + plan.steps:
            end_forward(tile, tape, job, leg.part, last, terminal)
        elif leg.backward:
            frame_adjoint(tile, tape, share, leg.frame, leg.part, parts, observe, cell, step)
        else:
            frame_forward(tile, tape, own, population, leg.frame, leg.part, parts, True, observe, cell, step)
    for i in features(phase.given):
        pool.values[i * pool.tiles] = out[i]
