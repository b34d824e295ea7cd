"""A training step in PyTorch: a Python loop over fused cells, captured as one graph on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bench.harness import tuning
from bench.harness.cases import RATE, Case
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from . import Rival, parameters
from .equations import Equations, Framework, equations_for
from .torch_team import Exchange, Helpers


class Rollout(torch.nn.Module):
    """From a batch's history and noise, each (times, batch, size), to its mean loss."""

    def __init__(self, equations: Equations, policy: Policy, wrap: Callable[[Any], Any]) -> None:
        super().__init__()
        self.equations, self.clock, self.advance = equations, equations.array(policy.clock), wrap(self._advance)
        self.w = {name: equations.array(value).requires_grad_() for name, value in parameters(policy.weights).items()}
        self.lstm = None
        if "gates" in self.w:  # the module runs the whole history in one fused call, and lends its weights to the cell
            lstm = self.lstm = torch.nn.LSTM(self.w["gates"].shape[1], self.w["recurrent"].shape[1]).to(self.clock)
            own = dict(zip(("gates", "recurrent", "gates.bias"), lstm.all_weights[0], strict=False))
            with torch.no_grad():
                for name, weight in own.items():
                    weight.copy_(self.w[name])
            self.w.update(own)
            self.no_bias = lstm.get_parameter("bias_hh_l0").requires_grad_(False).zero_()

    def _advance(self, x: Tensor, y: Tensor, state: Any, t: Tensor, dw: Tensor, delayed: Any, order: Any) -> Any:
        """`state` is the LSTM's (h, c), or the MLP's window."""
        w, eq = self.w, self.equations
        if "gates" not in w:
            hidden = torch.cat([state, t], 1)
            for index in range(len(w) // 2 - 1):
                hidden = functional.linear(hidden, w[f"hidden{index}"], w[f"hidden{index}.bias"]).relu_()
        else:
            state = torch.lstm_cell(
                torch.cat([x, t], 1), state, w["gates"], w["recurrent"], w["gates.bias"], self.no_bias
            )
            hidden = state[0]
        u = eq.control(functional.linear(hidden, w["output"], w["output.bias"]))
        new = eq.euler(x, y, delayed[0], u if order is None else order, dw)
        if "gates" not in w:
            state = torch.cat([state[:, x.shape[1] :], new], 1)
        return new, eq.next_memory(y, x, new, *delayed), state, u

    def forward(self, history: Tensor, noise: Tensor) -> Tensor:
        eq, (steps, batch, _) = self.equations, noise.shape
        times = self.clock[:, None, None].expand(-1, batch, 1)
        state: Any
        if self.lstm is None:
            state = history.transpose(0, 1).reshape(batch, -1)
        else:
            start = functional.pad(history[:1], (0, self.lstm.hidden_size - history.shape[2]))
            state = [part[0] for part in self.lstm(torch.cat([history[1:-1], times[:-steps]], 2), (start, start))[1]]
        xs, ys = list(history), [eq.first_memory(history)]
        us = [noise.new_zeros(batch, eq.model.m)] * eq.control_lags
        for k, (t, dw) in enumerate(zip(times[-steps:], noise, strict=True)):
            delayed, order = xs[k : k + 2] if eq.lags else [None, None], us[k] if eq.control_lags else None
            x, y, state, u = self.advance(xs[-1], ys[-1], state, t, dw, delayed, order)
            xs.append(x)
            ys.append(y)
            us.append(u)
        return eq.loss(torch.stack(xs[-steps - 1 :]), torch.stack(ys), torch.stack(us[-steps:])).mean()


class TorchLoop(Rival):
    """With one shard, the cores share each operation. `exchange` is given only to the other shards' processes."""

    def __init__(self, case: Case, shards: int = 1, exchange: Exchange | None = None) -> None:
        super().__init__(case)
        self.shards = tuning.shard_counts(case.device, shards, case.batch)[-1]
        torch.set_flush_denormal(True)
        torch.backends.cudnn.allow_tf32 = False
        self.kind: dict[str, Any] = {"device": case.device, "dtype": getattr(torch, case.dtype)}
        self.model, policy = case.build()
        self.equations = equations_for(
            self.model, Framework(torch, torch, functools.partial(torch.tensor, **self.kind))
        )
        self.rollout = Rollout(self.equations, policy, self.wrap)
        self.adam = torch.optim.Adam(self.rollout.w.values(), RATE, fused=True, capturable=case.device == "cuda")
        self.exchange, self.helpers = exchange, None
        if self.shards > 1 and exchange is None:
            self.exchange = Exchange(self.shards, sum(w.numel() for w in self.rollout.w.values()), case.dtype)
            self.helpers = Helpers(functools.partial(type(self), case, self.shards), self.exchange)
        self.graph = self._captured() if case.device == "cuda" else None

    @classmethod
    def tune(cls, case: Case, settled: dict[str, Any]) -> dict[str, Any]:
        """Always by the eager loop, which spares a compilation."""
        shards = tuning.shard_counts(case.device, case.threads, case.batch)
        return tuning.fastest(functools.partial(TorchLoop, case), {"shards": shards})

    def wrap(self, advance: Any) -> Any:
        return advance

    def sample(self) -> tuple[Tensor, Tensor]:
        uniform, normal = (functools.partial(draw, **self.kind) for draw in (torch.rand, torch.randn))
        model, batch = self.model, self.case.batch // self.shards
        return self.equations.history(uniform, normal, batch), model.h**0.5 * normal((model.steps, batch, model.noises))

    def _step(self) -> None:
        self.adam.zero_grad()
        self.rollout(*self.sample()).backward()
        if self.exchange:
            self.exchange.average([weight.grad for weight in self.rollout.w.values()])
        self.adam.step()

    def _captured(self) -> Callable[[], None]:
        torch.cuda.empty_cache()
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # capture needs every lazy allocation done, on a side stream
            for _ in range(3):
                self._step()
        torch.cuda.synchronize()
        self.adam.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            self._step()
        return graph.replay

    def run(self, steps: int) -> None:
        torch.set_num_threads(self.case.threads // self.shards)
        if self.helpers:
            self.helpers.order(steps)
        step = self.graph or self._step
        for _ in range(steps):
            step()
        self.rollout.w["output.bias"][0].item()

    def gradient(self, policy: Policy, history: Array, noise: Array) -> tuple[float, dict[str, Array]]:
        rollout = Rollout(self.equations, policy, self.wrap)
        shards = zip(np.split(history, self.shards), np.split(noise, self.shards), strict=True)
        inputs = ([self.equations.array(np.ascontiguousarray(a.swapaxes(0, 1))) for a in shard] for shard in shards)
        loss = torch.stack([rollout(*shard) for shard in inputs]).mean()
        gradient = torch.autograd.grad(loss, list(rollout.w.values()))
        return loss.item(), {name: value.cpu().numpy() for name, value in zip(rollout.w, gradient, strict=True)}

    def device_bytes(self) -> int:
        return torch.cuda.max_memory_reserved()


class CompiledTorchLoop(TorchLoop):
    """One time step is compiled. The whole loop would be unrolled, and take many minutes."""

    def __init__(self, case: Case, shards: int = 1, exchange: Exchange | None = None) -> None:
        torch.compiler.reset()  # or the earlier cases would use up the allowance of recompilations
        super().__init__(case, shards, exchange)

    def wrap(self, advance: Any) -> Any:
        return torch.compile(advance, dynamic=False, fullgraph=True)
