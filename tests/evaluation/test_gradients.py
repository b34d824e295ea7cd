"""The hand-written adjoint against central differences."""

import numpy as np
import pytest
from helpers import Mixed, loss_gradient, make, random_policy

import sddenet as sd
from sddenet.problems import BUILT_IN, Consumption, Portfolio
from sddenet.tracing.operations import OPERATIONS

NETWORKS = {
    "lstm": sd.LSTM(7),
    "gru": sd.GRU(5),
    "peephole": sd.PeepholeLSTM(3),
    "mlp": sd.MLP((9, 5), activation="tanh"),
    "plain lstm": sd.LSTM(11, plain=True, inputs="state"),
    "plain gru": sd.GRU(1, plain=True),
    "plain peephole": sd.PeepholeLSTM(5, plain=True),
    "plain mlp": sd.MLP((7, 3), plain=True, inputs="state"),
    "lstm on noise": sd.LSTM(5, inputs="noise"),
    "mlp on noise": sd.MLP((5,), inputs="noise", activation="sigmoid"),
}


def checked(problem, policy=None, **options):
    check = sd.gradcheck(problem, policy, device="cpu", **options)
    assert check.error < 1e-6, str(check)
    return check


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("problem", BUILT_IN)
def test_every_problem_with_every_network(problem, network):
    checked(BUILT_IN[problem](), NETWORKS[network], paths=19)


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "identity"])
@pytest.mark.parametrize("hidden", [(), (1,), (17, 230, 3)])
def test_every_activation_and_depth(activation, hidden):
    check = checked(Mixed(), sd.MLP(hidden, activation=activation))
    assert len(check.errors) == len(hidden) + 1


@pytest.mark.parametrize("network", NETWORKS)
def test_with_the_penalty_active(network):
    assert checked(Mixed(), random_policy(Mixed(), NETWORKS[network])).violations > 0.5


@pytest.mark.parametrize("problem", [Consumption(), Portfolio()], ids=["consumption", "portfolio"])
def test_with_wealth_below_zero(problem):
    policy = random_policy(problem, sd.LSTM(5, plain=True, inputs="state"))
    policy.outputs.offset[...] = policy.outputs.offset + (
        5.0 if isinstance(problem, Consumption) else np.array([0.0, 5.0])
    )
    assert checked(problem, policy).violations > 0


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("risk", [sd.CVaR(0.8), sd.Entropic(0.5), sd.MeanVariance(0.3)], ids=str)
def test_every_risk_criterion(risk, maximize):
    problem = make(Mixed, maximize=maximize)
    checked(problem, random_policy(problem, sd.GRU(5)), risk=risk)


@pytest.mark.parametrize("network", [sd.LSTM(5), sd.MLP((5,))], ids=["lstm", "mlp"])
def test_through_an_observation_and_own_noise(network):
    problem = make(
        Mixed,
        observe=lambda t, x, u: [np.tanh(x.lag(0.25)[:2]), t * x[2] * u.lag(0.125), u.memory(1.0)],
        noise=lambda rng, paths: 0.3 * rng.poisson(0.5, (paths, 8, 4)),
    )
    checked(problem, network)


@pytest.mark.parametrize("network", ["lstm", "gru", "mlp"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_float32_agrees_with_float64(name, network):
    """To 2e-5 of each weight matrix's gradient, in the Frobenius norm."""
    problem = BUILT_IN[name]()
    policy = random_policy(problem, NETWORKS[network])
    policy.inputs.inverse_scale[...] /= 10
    outputs = policy.outputs
    policy = policy.with_outputs(gain=outputs.gain / 10, shift=outputs.shift - 2 * outputs.maps)
    single, double = (
        policy.layout.split(loss_gradient(problem, policy, 128, dtype)) for dtype in ("float32", "float64")
    )
    for tensor, expected in double.items():
        assert 0 < np.linalg.norm(single[tensor] - expected) < 2e-5 * np.linalg.norm(expected), tensor


def test_a_wrong_adjoint_fails_the_check(monkeypatch):
    problem = make(drift=lambda t, x, u: np.tanh(u) + 1, terminal=lambda x: x**2)
    assert checked(problem).passed
    monkeypatch.setitem(OPERATIONS, "tanh", OPERATIONS["tanh"]._replace(adjoints=("{g} * (1.0001 - {y} * {y})",)))
    check = sd.gradcheck(problem, device="cpu")
    assert not check.passed
    assert min(check.errors.values()) > 1e-5
    assert "FAILED" in str(check)


@pytest.mark.parametrize("seed", range(4))
def test_a_relu_output_is_checked_where_it_is_alive(seed):
    network = sd.MLP((54, 54), plain=True, inputs="state", output="relu")
    assert min(checked(Consumption(), network, seed=seed).errors.values()) > 0


def test_a_dead_policy_does_not_pass():
    policy = random_policy(Consumption(), sd.GRU(3, output="relu"))
    policy.outputs.shift[...] -= 1000
    with pytest.raises(ValueError, match="no weight affects"):
        sd.gradcheck(Consumption(), policy, device="cpu")


def test_only_a_network_can_be_checked():
    with pytest.raises(TypeError, match="needs a network"):
        sd.gradcheck(problem := Portfolio(), problem.solution, device="cpu")
