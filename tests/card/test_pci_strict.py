"""`softhca pci --strict`: late commands, and interrupts with nothing behind them."""
import struct

import pytest

from pci_driver import BAR0, CLEAR_INTERRUPT, CONFIG, HCR, INTX, MSIX, RESET, layout
from processes import wait_until

NOTHING = "an interrupt finds no entry that software owns: "


@pytest.fixture
def card_options():
    return ["--strict"]


def test_a_polled_command_is_seen_busy_and_reads_its_mailbox_late(bench, driver):
    """The card waits 100 ms to be seen, which a busy machine may let pass now and then."""
    def was_late():
        driver.post("SET_PORT", 1, 1, layout((3, "BxxH", 1, 1000)))
        driver.put(driver.inbox + 6, struct.pack(">H", 60000))
        driver.write(BAR0, HCR + 8, bytes(4))
        seen_busy = driver.is_busy()
        wait_until(lambda: not driver.is_busy(), "the command")
        return seen_busy and driver.status == 0x03

    assert any(was_late() for _ in range(10))
    bench.says("MTU 60000 is over")
    bench.says("ignores a write at 0x8: command 0xc still has its go bit")


def test_commands_with_events_queue_up_and_keep_their_order(driver):
    for token in range(40):
        driver.post("NOP" if token % 3 else 0x65, event=True, token=token)
        wait_until(lambda: not driver.is_busy(), "room")
    for token in range(40):
        assert struct.unpack_from(">6xH7xB", driver.eq.take()) == (token, 0 if token % 3 else 2)


def test_a_reset_forgets_the_commands_that_wait(driver):
    driver.post("QUERY_FW")
    driver.write(BAR0, RESET, b"\0\0\0\1")
    driver.toggle = 0
    assert not driver.is_busy() and driver.attempt("QUERY_DEV_CAP") == 0x04


def test_msix_comes_again_for_entries_that_are_taken(bench, driver):
    driver.command("NOP", event=True)
    wait_until(lambda: driver.interrupts(MSIX), "the interrupt")
    driver.eq.take()
    driver.eq.acknowledge()
    assert driver.interrupts(MSIX) == 1 and not driver.eq.peek()
    bench.says(NOTHING + "an earlier pass has taken the entries")
    driver.eq.acknowledge()
    assert driver.interrupts(MSIX) == 0


def test_intx_comes_again_and_then_for_another_device(bench):
    driver = bench.attach().start(msix=False)

    def handle():
        """Returns whether the card owned up to the interrupt, and how many entries there were."""
        wait_until(lambda: driver.interrupts(INTX), "the line")
        is_ours, first = bool(driver.read(CONFIG, 6, 1)[0] & 8), driver.eq.consumed
        driver.write(BAR0, CLEAR_INTERRUPT, struct.pack(">I", 1 << 16))
        driver.unmask_line()
        while driver.eq.peek():
            driver.eq.take()
        driver.eq.acknowledge()
        return is_ours, driver.eq.consumed - first

    driver.command("NOP", event=True)
    assert [handle() for _ in range(4)] == [(True, 1), (False, 0), (False, 0), (False, 0)]
    reasons = [line.split(NOTHING)[1] for line in bench.card.stderr.splitlines() if NOTHING in line]
    assert [reason.split()[1] for reason in reasons] == ["earlier", "device", "device"]
