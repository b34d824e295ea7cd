"""Scores and pilots on several threads, against the same on one."""

import itertools
import threading

import numpy as np
import pytest
from composed_cases import Curved
from helpers import Mixed, make, random_policy
from numpy.testing import assert_array_equal

import sddenet as sd
from sddenet.engine.cpu import CpuEngine
from sddenet.engine.device import Device
from sddenet.evaluation import relay
from sddenet.evaluation.scorer import Scorer, as_policy
from sddenet.methods.constant import best_constant
from sddenet.methods.pilot import Pilot
from sddenet.model import sampling
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model

PROBLEMS = {
    "histories": Mixed(),
    "own noise": make(Mixed, noise=lambda rng, paths: rng.laplace(0, 0.2, (paths, 8, 4))),
    "parameters": Curved(),
    "populations": sd.problems.SystemicRisk(population=24),
}
each_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


@pytest.fixture(autouse=True)
def small_jobs_are_relayed(monkeypatch):
    monkeypatch.setattr(relay, "FEWEST_PATHS", 1)
    monkeypatch.setattr(sampling.Sampler, "kept_paths", 960)


def scores(problem, threads, paired=False, poll=lambda: None):
    model = Model(problem)
    sampler = Sampler(model, 3, "test", "float64", paired=paired)
    scorer = Scorer(model, sampler, 5001, Device("cpu", "", threads), poll=poll)
    assert relay.is_worth_relaying(sampler, scorer.own_paths, scorer.device) == (threads > 1)
    return scorer.run_all([as_policy(model, 0.2), as_policy(model, 0.25)])


@each_problem
@pytest.mark.parametrize("paired", [False, True])
def test_relayed_scores_are_those_of_one_thread(problem, paired):
    expected = scores(problem, 1, paired)
    for threads in 2, 5:
        assert_array_equal(scores(problem, threads, paired), expected)


def test_only_the_calling_thread_draws_and_polls():
    callers = set()

    class Watched(Mixed):
        def history(self, t, rng, paths):
            callers.add(threading.current_thread())
            return super().history(t, rng, paths)

    scores(Watched(), 2, poll=lambda: callers.add(threading.current_thread()))
    assert callers == {threading.current_thread()}


def test_an_interrupt_leaves_no_thread_at_work():
    polls = itertools.count()

    def poll():
        if next(polls) == 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scores(Mixed(), 2, poll=poll)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("sddenet-relay")]


def test_a_failure_on_the_other_thread_reaches_the_caller(monkeypatch):
    launch, failed = CpuEngine._launch, threading.Event()

    def failing(*arguments):
        if threading.current_thread().name.startswith("sddenet-relay"):
            failed.set()
            raise MemoryError
        failed.wait(60)
        return launch(*arguments)

    monkeypatch.setattr(CpuEngine, "_launch", failing)
    with pytest.raises(MemoryError):
        scores(Mixed(), 2)


def test_the_calling_thread_does_all_if_no_other_can_start(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    expected = scores(Mixed(), 1)
    monkeypatch.setattr(relay.ThreadPoolExecutor, "submit", refuse)
    assert_array_equal(scores(Mixed(), 2), expected)


@each_problem
def test_a_pilot_does_not_depend_on_its_threads(problem):
    one, several = (Pilot(Model(problem), 0, None, threads=threads) for threads in (1, 3))
    assert_array_equal(best_constant(several), best_constant(one))
    policy = random_policy(problem, sd.LSTM(3))
    for ours, theirs in zip(several.record(policy), one.record(policy), strict=True):
        assert np.array_equal(ours, theirs)
