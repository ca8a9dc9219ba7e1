"""Cards behind an IOMMU, where a CPU's address is of no use to them: a ConnectX-5 in a PC or in a
big-endian mainframe, cabled to a ConnectX-3 in a PC."""
import contextlib

import pytest

from exercises import ping, transfer, transfer_by_smc_r
from fabrics import Fabric
from guests import DEVICE, BigEndianGuest, Guest, rping, tcp_pair, wait_all

MIB = 1 << 20


@pytest.fixture(scope="module", params=["pc", pytest.param("s390x", marks=pytest.mark.thorough)])
def booted(build, request):
    with contextlib.closing(Fabric(build)) as fabric:
        cable = ["--cable", fabric.directory / "cable"]
        first = fabric, "a", "192.0.2.1", 1, cable
        guests = [Guest(*first, model="connectx-5", iommu=True) if request.param == "pc"
                  else BigEndianGuest(*first, model="connectx-5"),
                  Guest(fabric, "b", "192.0.2.2", 1, cable, iommu=True)]
        wait_all(guest.start("dmesg -C") for guest in guests)
        wait_all(guest.start_drivers() for guest in guests)
        yield guests


def test_the_cards_have_only_translated_addresses(pair):
    for guest in pair:
        if isinstance(guest, BigEndianGuest):
            assert guest.run("uname -m") == "s390x\n"
        else:
            assert guest.run(f"cat {DEVICE}/device/iommu_group/type") == "DMA\n"


def test_ping_and_tcp(pair):
    a, b = pair
    ping(a, b.address, "-s 3001")
    transfer(a, b, "tcp", MIB)
    transfer(b, a, "tcp", MIB)


def test_rping_in_both_directions(pair):
    a, b = pair
    assert rping(a, b, 5).count("ping data") == rping(b, a, 5).count("ping data") == 5


def test_inline_sends(pair):
    """The program sends inline what fits, and -c checks a byte of each page."""
    for output in tcp_pair(*pair, f"ibv_rc_pingpong -c -s 24 -n 50 -g {pair[0].gid_index(2)}"):
        assert "50 iters" in output and "invalid data" not in output


def test_smc_r(smc, pair):
    """A short message takes SMC-R's inline path where a card has one."""
    a, b = pair
    for size in 20, MIB:
        transfer_by_smc_r(a, b, size)
        transfer_by_smc_r(b, a, size)
