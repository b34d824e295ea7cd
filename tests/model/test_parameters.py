"""Building a problem again with other values."""

from functools import cached_property

import pytest
from data.models import Frozen, Plain, Tracking

from sddenet.model.parameters import rebuilt


@pytest.mark.parametrize("source", [Plain, Plain()], ids=["class", "instance"])
def test_what_the_constructor_derives_follows(source):
    assert rebuilt(source, {"variance": 4.0}).sigma == 2.0


def test_what_was_set_afterwards_stays_and_the_source_is_untouched():
    plain, tracking = Plain(), Tracking()
    plain.target, tracking.penalty = -1.0, 3.0
    assert (rebuilt(plain, {"variance": 4.0}).target, plain.sigma) == (-1.0, 0.5)
    assert rebuilt(tracking, {"sigma": 2.0}).penalty == 3.0
    assert rebuilt(Frozen(1.0), {"sigma": 2.0, "target": 5.0}).target == 5.0


def test_a_constructor_that_changes_its_argument_is_not_applied_twice():
    class Yearly(Tracking):
        def __init__(self, sigma=0.01, steps=8):
            self.sigma, self.steps = 16 * sigma, steps

        @cached_property
        def h(self):
            return 1 / self.steps

    source = Yearly()
    assert source.h == 1 / 8
    finer = rebuilt(source, {"steps": 16})
    assert (finer.sigma, finer.h) == (0.16, 1 / 16)


def test_a_constructor_sees_a_new_value_of_a_class_attribute():
    class Derives(Tracking):
        sig = 0.5

        def __init__(self):
            self.var = self.sig**2

    assert [rebuilt(source, {"sig": 3}).var for source in (Derives, Derives())] == [9, 9]
