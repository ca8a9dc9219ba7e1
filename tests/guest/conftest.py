"""Fixtures for a module whose own fixture `booted` gives two guests with cards."""
import re

import pytest

from exercises import kernel_warnings
from guests import wait_all


def pytest_collection_modifyitems(items):
    def applies(item):
        only = item.get_closest_marker("only")
        return not only or item.callspec.params["booted"] in only.args

    items[:] = filter(applies, items)


@pytest.fixture
def noisy_pair(booted):
    """For tests that provoke errors."""
    yield booted
    for guest in booted:
        assert not re.search("WARNING|BUG|Call Trace", "\n".join(kernel_warnings(guest)))


@pytest.fixture
def pair(booted):
    """Neither the kernels nor the cards may complain during the test."""
    before = [len(guest.card.stderr) for guest in booted]
    yield booted
    assert [kernel_warnings(guest) for guest in booted] == [[], []]
    assert [guest.complaints(start) for guest, start in zip(booted, before)] == [[], []]


@pytest.fixture
def smc(booted):
    """An SMC-R link outlives its sockets, and its keep-alive fails when a later test resets the
    peer's card. Ending the link fails a SEND too, so name this fixture before `pair`."""
    wait_all(guest.start("modprobe smc") for guest in booted)
    yield
    for guest in booted:
        guest.run("until rmmod smc; do sleep 0.1; done")
