"""PyTorch's data parallelism on a CPU: a process for each shard, with gradients averaged through shared memory."""

from __future__ import annotations

import multiprocessing
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

_CONTEXT = multiprocessing.get_context("spawn")
PATIENCE = 600.0  # seconds that a process waits for the others, which may be compiling


class Exchange:
    """Every process has a copy, with its own `rank`."""

    def __init__(self, shards: int, size: int, dtype: str) -> None:
        self.rank, self.shards, self.dtype, self.turn = 0, shards, dtype, 0
        # Two sets of rows are used in turn, so that one barrier a step is enough.
        self.memory = _CONTEXT.RawArray("f" if dtype == "float32" else "d", 2 * shards * size)
        self.barrier = _CONTEXT.Barrier(shards, timeout=PATIENCE)

    def average(self, gradients: Sequence[torch.Tensor]) -> None:
        self.turn = 1 - self.turn
        rows = torch.frombuffer(self.memory, dtype=getattr(torch, self.dtype)).view(2, self.shards, -1)[self.turn]
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=rows[self.rank])
        self.barrier.wait()
        for gradient, mean in zip(gradients, rows.mean(0).split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(mean.view(gradient.shape))


def _serve(build: Callable[..., Any], exchange: Exchange, rank: int, orders: Connection) -> None:
    exchange.rank = rank
    torch.manual_seed(rank)
    try:
        member = build(exchange=exchange)
        while steps := orders.recv():
            member.run(steps)
    except BaseException:
        exchange.barrier.abort()
        raise


def _dismiss(pipes: Sequence[Connection]) -> None:
    for pipe in pipes:
        pipe.send(0)


class Helpers:
    """The processes of all shards but the first. They end with this object."""

    def __init__(self, build: Callable[..., Any], exchange: Exchange) -> None:
        self.pipes = []
        for rank in range(1, exchange.shards):
            ours, theirs = _CONTEXT.Pipe()
            _CONTEXT.Process(target=_serve, args=(build, exchange, rank, theirs), daemon=True).start()
            self.pipes.append(ours)
        weakref.finalize(self, _dismiss, self.pipes).atexit = False

    def order(self, steps: int) -> None:
        if steps:
            for pipe in self.pipes:
                pipe.send(steps)
