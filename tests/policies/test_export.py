"""The controller for many paths and the ONNX file give the controls that the kernels simulate."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from deployed import assert_deployed, roll_out, session_of
from helpers import Mixed, make, random_policy
from numpy.testing import assert_allclose

import sddenet as sd
from sddenet.cli.main import main
from sddenet.kernels.networks import activations

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

NETWORKS = [
    *(kind(5, plain=plain) for kind in (sd.LSTM, sd.GRU, sd.PeepholeLSTM) for plain in (False, True)),
    *(sd.MLP((6, 4), 0.25, activation) for activation in activations.NAMES),
    sd.LSTM(),
    sd.MLP((), 0.0),
    sd.MLP((4,), plain=True, inputs="state", output="relu"),
    sd.LSTM(3, inputs="noise"),
    sd.GRU(2, plain=True, inputs="state", bounds=(0.0, 0.2)),
    sd.LSTM(3, warmup=2.0),  # these two read further back than the history goes
    sd.MLP((4,), 2.0),
]


class Observed(Mixed):
    """Every kind of delay term, with weights and constants that change in time."""

    def observe(self, t, x, u):
        fading = x.integral(lambda s: np.exp(s * (1 + t)), 0.25)
        mixed = u.weighted(np.arange(12.0).reshape(2, 3, 2) / 10 + t)
        knots = np.interp(x[0], [-1.0, t - 0.5, 2.0], [t, 1.0, 0.0])
        return [fading, mixed, knots, np.max(x.lag(0.25)) * np.cos(t), u.memory(2.0), x.memory(-1.0, 0.5, "trapezoid")]


class ShortHistory(Observed):
    history_length = 0.125


@pytest.mark.parametrize("network", NETWORKS, ids=lambda network: "-".join(map(str, network.chosen().values())))
def test_every_network(network, tmp_path):
    assert_deployed(Mixed(), random_policy(Mixed(), network), tmp_path)


@pytest.mark.parametrize("problem", [Observed(), ShortHistory()], ids=["long", "short"])
@pytest.mark.parametrize("network", [sd.LSTM(3), sd.MLP((4,), 0.25)], ids=["lstm", "mlp"])
def test_a_problems_own_observe(problem, network, tmp_path):
    assert_deployed(problem, random_policy(problem, network), tmp_path)


class Rich(Mixed):
    """Delays off the grid, of expressions, and that move with the time, the state or the control."""

    def observe(self, t, x, u):
        effort = np.sin(u * x[:2] + t) + u.lag(0.05)
        return [
            *(signal.lag(0.3) for signal in (x, u, effort, np.exp(t * x))),
            *(signal.lag(0.15 + 0.3 * abs(t)) for signal in (x, u, effort, x**2)),
            *(signal.lag(0.3 + 0.3 * x[0], longest=0.5) for signal in (x, u, effort, x**2)),
            *(signal.memory(1.0, 0.3) for signal in (x, u, effort, x**2)),
            *(signal.memory(2.0) for signal in (effort, np.cos(x + t), x.memory(1.0) * u.lag(0.125)[0])),
            *(signal.integral(lambda s: np.cos(s + t), 0.3) for signal in (effort, np.tanh(x.lag(0.2 + 0.1 * abs(t))))),
            (x**2).weighted(np.arange(12.0).reshape(2, 2, 3) / 10),
            x.lag(u[0] + 0.2, longest=0.4).lag(0.25),
            x.lag(0.05),
        ]


class RichAndShort(Rich):
    history_length = 0.125


@pytest.mark.parametrize("problem", [Rich(), RichAndShort()], ids=["long", "short"])
@pytest.mark.slow
def test_every_kind_of_delay(problem, tmp_path):
    assert_deployed(problem, random_policy(problem, sd.GRU(3, warmup=0.375)), tmp_path)


def test_a_problem_without_delay_is_fed_no_history(tmp_path):
    problem = make(drift=lambda t, x, u: u, diffusion=lambda t, x, u: 1.0)
    policy = random_policy(problem, sd.MLP((3,)))
    assert policy.export(tmp_path / "a.onnx") == {"history_steps": 0, "memory_size": 1, "time_step": 0.25, "steps": 4}
    assert_deployed(problem, policy, tmp_path)


@pytest.mark.slow
def test_a_policy_with_a_network_for_each_step(tmp_path):
    problem = make(
        drift=lambda t, x, u: u + u.lag(0.25) - x.lag(0.25),
        diffusion=lambda t, x, u: 0.5,
        running=lambda t, x, u: u @ u + (x[0] - 4 * t) ** 2,
        control_bounds=(-1.0, 2.0),
    )
    result = sd.train(problem, method="hybrid", iterations=5, test_paths=64, device="cpu", progress=False)
    assert_deployed(problem, result.policy, tmp_path)


def test_a_network_with_more_weights_than_a_traced_equation_may_hold(tmp_path):
    assert_deployed(Mixed(), random_policy(Mixed(), sd.MLP((1100, 1000), 0.0)), tmp_path, paths=1)


def test_paths_of_one_batch_may_start_at_different_calls(tmp_path):
    policy = random_policy(Mixed(), sd.LSTM(3, warmup=2.0))
    run, size = sd.simulate(Mixed(), policy, paths=2, device="cpu"), policy.export(tmp_path / "a.onnx")["memory_size"]
    fed = np.concatenate([run.history[:, :-1], run.x], axis=1)
    session, memory, controls = session_of(tmp_path / "a.onnx"), np.zeros((2, size)), []
    for call in range(fed.shape[1]):
        memory[1] *= call > 2
        u, memory = session.run(None, {"x": np.array([fed[0, call], fed[1, max(call - 2, 0)]]), "memory": memory})
        controls.append(u)
    live = np.array(controls)[policy.history_steps :]
    assert_allclose(live[:-1, 0], run.u[0], atol=1e-12)
    assert_allclose(live[2:, 1], run.u[1, :-1], atol=1e-12)
    assert np.isnan(live[-1, 0]).all(), "The horizon is over."


def test_observations_can_be_an_input_in_place_of_observe(tmp_path):
    problem = make(drift=lambda t, x, u: u, diffusion=lambda t, x, u: 1.0, observe=lambda t, x, u: np.sin(x))
    policy = random_policy(problem, sd.GRU(3, warmup=0.5))
    run, policy.problem = sd.simulate(problem, policy, paths=3, device="cpu"), None
    with pytest.raises(ValueError, match="observations=True"):
        policy.export(tmp_path / "a.onnx")
    assert policy.export(tmp_path / "a.onnx", observations=True)["history_steps"] == 2
    seen = np.sin(np.concatenate([run.x[:, [0, 0]], run.x[:, :-1]], axis=1))
    assert_allclose(roll_out(tmp_path / "a.onnx", {"x": 0 * seen, "observations": seen}), run.u, atol=1e-12)


def test_the_controller_takes_overrides_and_past_controls_for_each_path():
    policy, rng = random_policy(Observed(), sd.GRU(3)), np.random.default_rng(0)
    history, past = rng.normal(size=(2, policy.history_steps + 1, 3)), rng.normal(size=(2, *policy.past_controls.shape))
    states, applied = rng.normal(size=(4, 2, 3)), rng.normal(size=(4, 2, 2))

    def controls(controller, path):
        controller.reset(history[path], past[path])
        return np.array([controller.step(x[path], applied=u[path]) for x, u in zip(states, applied, strict=True)])

    together = controls(pickle.loads(pickle.dumps(policy.controller(paths=2))), slice(None))
    assert_allclose(together.swapaxes(0, 1), [controls(policy.controller(), path) for path in range(2)], atol=1e-13)


def test_the_controller_for_many_paths_refuses_misuse():
    policy = random_policy(Mixed(), sd.GRU(2))
    for paths, message in (0, "paths must be at least 1"), (2**30, "GB of memory"):
        with pytest.raises(ValueError, match=message):
            policy.controller(paths=paths)
    controller = policy.controller(paths=2)
    controller.reset(0.0)
    with pytest.raises(ValueError, match=r"a row for each path: \(2, 3\)"):
        controller.step(np.zeros((3, 2)))


def test_export_refuses_a_wrong_name_an_existing_file_and_a_missing_package(tmp_path, monkeypatch):
    policy = random_policy(Mixed(), sd.GRU(2))
    with pytest.raises(ValueError, match=r"end with \.onnx"):
        policy.export(tmp_path / "a.h5")
    policy.export(tmp_path / "a.onnx")
    with pytest.raises(ValueError, match="exists"):
        policy.export(tmp_path / "a.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match="pip install onnx"):
        policy.export(tmp_path / "a.onnx", overwrite=True)


MODEL = """
import sddenet as sd

class Lagged(sd.Problem):
    horizon, steps, gain = 1.0, 4, 1.0
    def drift(self, t, x, u): return u
    def diffusion(self, t, x, u): return 1.0
    def running(self, t, x, u): return x @ x + u @ u
    def observe(self, t, x, u): return self.gain * x.lag(0.25)
"""
ELSEWHERE = """
import pickle, sys
sys.modules["sddenet"] = None
import numpy as np, onnxruntime

session, controls = onnxruntime.InferenceSession("run.onnx"), []
fed = pickle.load(sys.stdin.buffer)
memory = np.zeros((len(fed), session.get_inputs()[1].shape[1]))
for x in fed.swapaxes(0, 1):
    u, memory = session.run(["u", "next_memory"], {"x": x, "memory": memory})
    controls.append(u)
pickle.dump(np.stack(controls, axis=1), sys.stdout.buffer)
"""


@pytest.mark.slow
def test_the_command_writes_a_file_that_runs_without_sddenet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lagged.py").write_text(MODEL)
    train = "train --problem lagged.py:Lagged --set gain=3 --iterations 10 --test-paths 64 --device cpu --out run.h5"
    assert CliRunner().invoke(main, train.split()).exit_code == 0
    assert "--problem" in CliRunner().invoke(main, ["export", "run.h5"]).output
    done = CliRunner().invoke(main, ["export", "run.h5", "--problem", "lagged.py:Lagged", "--json"])
    assert json.loads(done.stdout)["history_steps"] == 1
    samples = sd.load("run.h5").samples
    fed = pickle.dumps(np.concatenate([0 * samples["x"][:, :1], samples["x"][:, :-1]], axis=1, dtype=float))
    ran = subprocess.run([sys.executable, "-I", "-c", ELSEWHERE], input=fed, stdout=subprocess.PIPE, check=True)
    assert_allclose(pickle.loads(ran.stdout)[:, 1:], samples["u"], atol=1e-6)  # the samples are in float32
