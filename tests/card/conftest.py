"""A running card for the tests that work its registers."""
import contextlib
import signal

import pytest

from pci_driver import MAC, Cable, Driver


class Bench:
    """A running card, and what is attached to it."""

    def __init__(self, fabric, stack, options):
        self.stack, self.path = stack, fabric.directory / "card"
        self.card = fabric.spawn("softhca", "pci", "--socket", self.path, "--mac", MAC.hex(":"),
                                 "--cable", fabric.directory / "cable", "--log", "calls", *options)
        self.cable = self.plug()

    def plug(self):
        return self.stack.enter_context(contextlib.closing(Cable(self.path.with_name("cable"))))

    def attach(self, **options):
        return self.stack.enter_context(contextlib.closing(Driver(self.path, **options)))

    def says(self, text):
        self.card.wait_for_output(text)


@pytest.fixture
def card_options():
    """A test or a module overrides this."""
    return []


@pytest.fixture
def bench(fabric, card_options):
    with contextlib.ExitStack() as stack:
        made = Bench(fabric, stack, card_options)
        yield made
        made.card.send_signal(signal.SIGTERM)
        made.card.wait()
        assert not made.path.exists()


@pytest.fixture
def driver(bench):
    return bench.attach().start()
