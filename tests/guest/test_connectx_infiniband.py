"""Linux's drivers and iPXE on `softhca pci --link-layer infiniband`."""
import contextlib
import re

import pytest

from card_peer import SIZE, Program, pattern
from exercises import check_multicast, conform, ping, transfer
from fabrics import Fabric
from guests import DEVICE, MODELS, PORT, InfinibandGuest, kernels_for, rping, tcp_pair, wait_all
from ipxe import fetch_with_ipxe
from processes import wait_until

MIB = 1 << 20
# Linux rejects these on any InfiniBand port; see docs/conformance.md.
LOOPBACK_CHECKS = [f"cm/loopback.ipv{version}{kind}"
                   for version in "46" for kind in ("", "-wildcard")]


@contextlib.contextmanager
def two_guests(build, model, *options):
    with contextlib.closing(Fabric(build, "infiniband")) as fabric:
        guests = [InfinibandGuest(fabric, name, f"192.0.2.{number}", options, model=model,
                                  linux=linux)
                  for number, name, linux in zip((1, 2), "ab", kernels_for(model))]
        wait_all(guest.start("dmesg -C") for guest in guests)
        wait_all(guest.start_drivers() for guest in guests)
        yield guests


@pytest.fixture(scope="module", params=MODELS)
def booted(build, request):
    with two_guests(build, request.param) as guests:
        for guest in guests:
            guest.await_link()
        yield guests


def test_the_drivers_see_an_active_infiniband_port(pair):
    for guest in pair:
        assert guest.run(f"cat {PORT}/link_layer {PORT}/state {PORT}/sm_lid").split() == [
            "InfiniBand", "4:", "ACTIVE", "0x1"]
    assert {guest.lid() for guest in pair} == {2, 3}


def test_ipoib_in_datagram_mode(pair):
    a, b = pair
    ping(a, b.address, "-s 20000")
    transfer(a, b, "tcp", MIB)
    check_multicast(a, b)


def test_ipoib_in_connected_mode(noisy_pair):
    """The kernel warns that this mode drops large multicast packets."""
    a, b = noisy_pair
    try:
        wait_all(guest.start("echo connected >/sys/class/net/ib0/mode; ip link set ib0 mtu 65520")
                 for guest in noisy_pair)
        ping(a, b.address, "-M do -s 60000")
        transfer(b, a, "tcp", MIB)
        check_multicast(b, a)
    finally:
        wait_all(guest.start("echo datagram >/sys/class/net/ib0/mode") for guest in noisy_pair)


def test_guests_talk_by_lid_and_through_the_connection_manager(pair):
    for program in "ibv_rc_pingpong -c", "ibv_ud_pingpong -s 1000":
        for output in tcp_pair(*pair, f"{program} -n 100"):
            assert "100 iters" in output and "invalid data" not in output
    assert rping(*pair, count=5).count("ping data") == 5


def test_a_guest_and_a_host_program_talk_by_lid(pair):
    guest = pair[0]
    program = Program(guest.fabric, "rc")
    lid = re.search(r"port_lid:\s+(\d+)", guest.fabric.run("ibv_devinfo").stdout)[1]
    job = guest.start(f"""
        {{
            printf '%s\\n' 'lid {lid}' 'connect :: {program.qpn} {program.buffer} {program.key}'
            until [[ -e /run/jobs/go ]]; do sleep 0.1; done
            printf '%s\\n' 'read {SIZE}' wait 'show 4' 'fill 2' 'send {SIZE}' wait
        }} | card_peer rc""")
    job.wait_for_output("\n")
    program.do(f"lid {guest.lid()}", f"connect :: {job.output.splitlines()[0]}", "fill 1",
               f"receive {SIZE}")
    (guest.directory / "go").touch()
    assert program.do("wait") == f"success, {SIZE}" and program.contents() == pattern(2)
    assert pattern(1, 4).hex() in job.wait().splitlines()


def test_the_tools_see_the_guests_from_the_host_and_from_a_guest(pair):
    a, b = pair
    b.run(f"echo -n 'the second guest' >{DEVICE}/node_desc")
    ping(a, b.address)
    for output in a.fabric.run("ibnetdiscover").stdout, a.run("ibnetdiscover"):
        assert '"a card"' in output and '"the second guest"' in output
    assert "the second guest" in a.run("saquery -N")
    assert int(b.run(f"cat {PORT}/counters/port_rcv_packets")) >= 3


@pytest.mark.only("connectx-3")
@pytest.mark.parametrize("release, model, address", [
    ("bookworm", "connectx", "192.0.2.111"), ("trixie", "connectx-3", "192.0.2.112")])
def test_ipxe_fetches_a_file_over_ipoib(pair, release, model, address):
    console, complaints = fetch_with_ipxe(pair[0], release, address, ["--model", model])
    assert "Link:up" in console and complaints == ""


@pytest.mark.thorough
def test_conformance_through_the_provider(noisy_pair):
    """The groups whose packets or addresses depend most on the link layer."""
    passed = conform(dict(zip(noisy_pair, ["infiniband datagram multicast device", "cm"])),
                     LOOPBACK_CHECKS)
    assert len(passed) >= 85 and "infiniband/connect-by-gid" in passed


@pytest.mark.thorough
@pytest.mark.parametrize("model", MODELS)
def test_opensm_on_the_host_and_then_in_a_guest(build, model):
    with two_guests(build, model, "--sm", "external") as (a, b):
        fabric = a.fabric
        assert a.run(f"cat {PORT}/state {PORT}/lid").split() == ["2:", "INIT", "0x0"]
        manager = fabric.start("opensm", "-f", "opensm.log", env={
            "OSM_CACHE_DIR": str(fabric.directory), "OSM_TMP_DIR": str(fabric.directory)})
        for guest in a, b:
            guest.await_link()
        ping(a, b.address)
        assert "SMINFO_MASTER" in b.run("sminfo")
        manager.close()

        # Its partition reaches both kernels as events, and IPoIB joins its groups.
        a.start("""
            echo 'Default=0x7fff,ipoib:ALL=full; Blue=0x5,ipoib:ALL=full;' >partitions
            OSM_CACHE_DIR=/tmp OSM_TMP_DIR=/tmp opensm -f opensm.log -P partitions""")
        wait_all(guest.start(f"""
            until grep -q 0x8005 {PORT}/pkeys/1; do sleep 0.1; done
            ip link add link ib0 name blue up type ipoib pkey 0x8005
            ip address add 198.51.100.{number}/24 dev blue
            until [[ $(ip link show blue) == *"state UP"* ]]; do sleep 0.1; done""")
                 for number, guest in enumerate((a, b), 1))
        ping(b, "198.51.100.1")
        ping(b, a.address)
        wait_until(lambda: f"sm lid {a.lid()} " in fabric.run("sminfo", check=False).stdout,
                   "the host to find the guest's manager")
