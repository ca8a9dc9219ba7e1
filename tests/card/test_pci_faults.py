"""Faults and capture on the port of `softhca pci`."""
import contextlib
import signal

from scapy.layers.l2 import Ether
from scapy.utils import rdpcap

from pci_driver import BAR0, GID, MAC, RESET, UC, WRITE, Cable, Driver, Qp, pointer, remote


def test_rules_strike_and_the_capture_is_the_wire(fabric):
    card = fabric.spawn("softhca", "pci", "--socket", "card", "--cable", "cable",
                        "--mac", "02:00:00:00:00:01", "--pcap", "port.pcap",
                        "--fault", "drop,nth=2", "--fault", "duplicate,nth=3",
                        "--fault", "delay=50ms,nth=4")
    with contextlib.closing(Cable(fabric.directory / "cable")) as cable, \
            contextlib.closing(Driver(fabric.directory / "card")) as driver:
        qp = Qp(driver.start(), UC).connect(0x77, GID[:15] + b"\2", MAC[:5] + b"\2")
        qp.post(WRITE, remote(0) + pointer(0, 5 * 1024))
        frames = [cable.receive() for _ in range(5)]
        assert sorted(int.from_bytes(frame[51:54], "big") for frame in frames) == [0, 2, 2, 3, 4]
    card.send_signal(signal.SIGTERM)
    card.wait()
    captured = rdpcap(str(fabric.directory / "port.pcap"))
    assert all(isinstance(frame, Ether) for frame in captured)
    assert sorted(frame.original for frame in captured) == sorted(frames)


def test_a_time_scale_outlasts_the_drivers_reset(fabric):
    fabric.spawn("softhca", "pci", "--socket", "card", "--time-scale", "0.000001")
    with contextlib.closing(Driver(fabric.directory / "card")) as driver:
        driver.write(BAR0, RESET, b"\0\0\0\1")
        hours = (32, "B", 31 << 3)
        qp = Qp(driver.start(), fields=[hours]).connect(0x77, GID[:15] + b"\2", MAC[:5] + b"\2")
        qp.post(WRITE, remote(0) + pointer(0, 8))
        assert qp.cq.syndrome() == 0x15


def test_a_rule_that_needs_a_process_is_refused(fabric):
    process = fabric.softhca("pci", "--socket", "card", "--fault", "fail=ibv_reg_mr", check=False)
    assert process.returncode == 2 and "a card takes only the fault rules" in process.stderr
