"""Histories and noise that are drawn ahead on other threads, as for a GPU."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_cases import OwnNoise
from hypothesis import given, settings
from hypothesis import strategies as st

import sddenet as sd
from sddenet.model.sampling import Prefetch, Sampler, Supply
from sddenet.model.traced import Model

PREFETCH = Supply(prefetch=Prefetch(np, np.array, ThreadPoolExecutor(1), ThreadPoolExecutor(4), ahead=4))


def sampler(problem):
    return Sampler(Model(problem), 0, "train", "float32", paired=True)


@pytest.mark.parametrize("problem", [sd.problems.Portfolio(), OwnNoise()], ids=["thread-safe", "own noise"])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(1, 5000), st.integers(0, 3)), min_size=1, max_size=6))
def test_the_paths_are_the_same_in_any_order(problem, requests):
    prefetched, plain = sampler(problem), sampler(problem)
    for pairs, count, iteration in requests:
        ours = prefetched.draws(2 * pairs, count, iteration, 9000, PREFETCH)
        theirs = plain.draws(2 * pairs, count, iteration, 9000)
        np.testing.assert_array_equal(ours.history, theirs.history)
        np.testing.assert_array_equal(ours.noise, theirs.noise)


@pytest.mark.parametrize("card_first", [True, False])
def test_a_card_and_the_cpu_share_one_draw(card_first):
    calls = []

    class Counted(sd.problems.Portfolio):
        def history(self, t, rng, paths):
            calls.append(paths)
            return rng.uniform(1, 2, (paths, 1, 1))

    shared, supplies = sampler(Counted()), [PREFETCH, Supply()][:: 1 if card_first else -1]
    calls.clear()
    first, second = (shared.draws(0, 64, supply=supply).history for supply in supplies)
    np.testing.assert_array_equal(first, second)
    assert len(calls) == 1


def test_an_override_that_keeps_state_runs_on_one_thread_at_a_time():
    class Reusing(sd.problems.Portfolio):
        def history(self, t, rng, paths):
            self._level = rng.uniform(1, 2, (paths, 1, 1))
            time.sleep(0.002)
            return self._level

    problem = Reusing()
    prefetched, plain = sampler(problem), sampler(problem)
    for iteration in range(4):  # the plain draws overlap those that are made ahead
        ours = prefetched.draws(0, 8192, iteration, 8192, PREFETCH)
        np.testing.assert_array_equal(ours.history, plain.draws(0, 8192, iteration, 8192).history)


def test_a_marked_method_runs_on_several_threads_at_once():
    both = threading.Barrier(2, timeout=60)

    class Meeting(sd.problems.Portfolio):
        @sd.thread_safe
        def history(self, t, rng, paths):
            if threading.current_thread() is not threading.main_thread():
                both.wait()
            return rng.uniform(1, 2, (paths, 1, 1))

    assert len(sampler(Meeting()).draws(0, 4096, supply=PREFETCH).history) == 2048


def test_a_mistake_on_another_thread_reaches_the_caller():
    class Failing(sd.problems.Portfolio):
        def history(self, t, rng, paths):
            return rng.normal(size=(paths, len(t))) if paths < 100 else {}["missing"]

    with pytest.raises(ValueError, match=r"history.*KeyError"):
        sampler(Failing()).draws(0, 8, supply=PREFETCH)
