"""A ConnectX-3 and a ConnectX-5 on one fabric, with programs of the host and no privilege."""
import contextlib
import json
import re
import signal
from pathlib import Path

import pytest

from guests import CM_LISTENS, PORT, FabricGuest, rping, wait_all
from ipxe import fetch_with_ipxe
from machines import Peer, lone_machine
from network import Unavailable

RPING = "-C 20 -S 20000 -V -v"


@pytest.fixture(scope="module")
def guests(build):
    with contextlib.ExitStack() as stack:
        try:
            machine = stack.enter_context(lone_machine(build))
        except Unavailable as reason:
            pytest.skip(str(reason))
        made = [FabricGuest(machine, "a", "192.0.2.101"),
                FabricGuest(machine, "b", "192.0.2.102", model="connectx-5")]
        wait_all(guest.start_drivers() for guest in made)
        yield made


@pytest.fixture(params=[pytest.param(0, id="connectx-3"),
                        pytest.param(1, id="connectx-5", marks=pytest.mark.thorough)])
def guest(guests, host, request):
    return guests[request.param]


@pytest.fixture
def host(guests):
    yield guests[0].fabric
    guests[0].fabric.softhca("fault", "clear")
    for guest in guests:
        assert not re.search("WARNING|BUG|Call Trace", guest.run("dmesg"))


def serve_on_host(host, command):
    server = host.start(*command.split(), options=["--log", "calls"])
    server.wait_for_output("rdma_cm LISTEN: ok")
    return server


def rping_from_guest(guest, host, address):
    server = serve_on_host(host, f"rping -s -a {address} {RPING}")
    assert guest.run(f"rping -c -a {address} {RPING}").count("ping data") == 20
    server.wait()


def rping_from_host(guest, host, address):
    server = guest.serve(f"rping -s -a {address} {RPING}", CM_LISTENS)
    assert host.run(*f"rping -c -a {address} {RPING}".split()).stdout.count("ping data") == 20
    server.wait()


def test_rping_with_a_host_program_as_an_ordinary_user(guest, host):
    rping_from_guest(guest, host, host.ipv4)
    rping_from_host(guest, host, guest.address)
    assert guest.card.stderr == ""
    for process in guest.card, guest.qemu:
        assert "CapEff:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text()
    assert host.host.configure("ip tuntap list") == ""


def test_the_guest_may_be_in_another_subnet(guests, host):
    guest = guests[1]
    guest.run(f"""
        ip address add 198.51.100.2/24 dev eth0
        ip route add {host.ipv4} dev eth0 src 198.51.100.2
        until grep -qs c633:6402 {PORT}/gids/*; do sleep 0.1; done""")
    try:
        rping_from_guest(guest, host, host.ipv4)
        rping_from_host(guest, host, "198.51.100.2")
    finally:
        guest.run("ip address delete 198.51.100.2/24 dev eth0")


def test_rping_over_ipv6(guest, host):
    address = "fd00::" + guest.address.split(".")[3]
    guest.run(f"""
        ip address add {address}/64 dev eth0
        until grep -qs '^fd00' {PORT}/gids/*; do sleep 0.1; done""")
    rping_from_guest(guest, host, host.ipv6)
    rping_from_host(guest, host, address)


def test_a_port_without_a_listener_rejects(guest, host):
    assert "REJECTED, error 8" in guest.run(f"rping -c -a {host.ipv4} -C 1", check=False)
    client = host.run("rping", "-c", "-a", guest.address, "-C", "1", check=False)
    assert "REJECTED, error 8" in client.stderr


@pytest.mark.parametrize("program", ["ib_write_bw -s 16384", "ib_read_bw -s 16384",
                                     "ib_send_lat -s 200"])
def test_perftest(guest, host, program):
    command = f"{program} -R -F -n 100"
    server = serve_on_host(host, command)
    assert re.search(r"^ \d+ +100 ", guest.run(f"{command} {host.ipv4}"), re.M)
    server.wait()


def test_rc_without_the_connection_manager(guests, host):
    """Each end takes its own port's MTU, so the guest's must be raised to match the host's."""
    guest, peer = guests[1], Peer(host, target=True, operation="read", timeout=20)
    job = guest.start(f"""
        ip link set eth0 mtu 9000
        until grep -q ACTIVE {PORT}/state; do sleep 0.1; done
        printf '%s\\n' '{peer.cards[0]}' 3 |
            net_peer --operation=read --timeout=20 --address=::ffff:{guest.address}""")
    job.wait_for_output("connected")
    peer.connect(job.output.splitlines()[:1])
    peer.start(3)
    peer.finish()
    assert job.wait().endswith("connected\nok\n")


def test_two_guests_ping_and_rping(guests):
    a, b = guests
    a.run(f"ping -c 3 -i 0.2 -w 120 -s 1400 {b.address}")
    assert rping(a, b, count=5).count("ping data") == 5


@pytest.mark.parametrize("release, model, address", [
    ("bookworm", "connectx", "192.0.2.111"), ("trixie", "connectx-3", "192.0.2.112")])
def test_ipxe_fetches_a_file_over_ethernet(guests, release, model, address):
    console, complaints = fetch_with_ipxe(guests[0], release, address, ["--model", model])
    assert "Link:up" in console and complaints == ""


@pytest.mark.thorough
def test_linux_drives_the_first_connectx_under_strict(guests, host):
    """That model has A0 steering and RoCE v1."""
    old = FabricGuest(host, "c", "192.0.2.103", ["--model", "connectx", "--strict"])
    for options in "msi_x=0", "":
        old.start_drivers(options, roce_version=1).wait()
        old.run(f"ping -c 3 -i 0.2 -w 120 {guests[0].address}")
        assert old.run("read_with_events 20") == "20 READs\n"
        old.stop_drivers().wait()
    assert not re.search("WARNING|BUG|Call Trace|nobody cared|timed out", old.run("dmesg"))
    lines = old.card.stderr.splitlines()
    assert [line for line in lines if "finds no entry that software owns" not in line] == []
    assert "shares the INTx line" in old.card.stderr and "an earlier pass" in old.card.stderr
    old.qemu.close()


@pytest.mark.thorough
def test_linux_drives_the_connectx_5_under_strict(guests, host):
    strict = FabricGuest(host, "d", "192.0.2.104", ["--strict"], model="connectx-5", linux="6.12")
    strict.start_drivers().wait()
    assert rping(guests[0], strict, count=5).count("ping data") == 5
    strict.stop_drivers().wait()
    assert not re.search("WARNING|BUG|Call Trace|nobody cared|time(d )?out", strict.run("dmesg"))
    assert strict.card.stderr == ""
    strict.qemu.close()


def test_dropped_packets_are_sent_again(guest, host):
    before = host.counters("card")
    host.softhca("fault", f"drop,op=send,every=9,count=2,pid={guest.card.pid}")
    rping_from_guest(guest, host, host.ipv4)
    after = host.counters("card")
    assert after["injected_faults"] - before["injected_faults"] == 2
    assert after["retransmissions"] - before["retransmissions"] >= 2


def test_the_guest_sees_its_port_go_down_and_up(guest, host):
    for rule, link, port in ("port-down", "NO-CARRIER", "DOWN"), ("port-up", "state UP", "ACTIVE"):
        host.softhca("fault", f"{rule},pid={guest.card.pid}")
        guest.run(f"""
            until [[ $(ip link show eth0) == *"{link}"* ]]; do sleep 0.1; done
            until grep -q {port} {PORT}/state; do sleep 0.1; done""")
    rping_from_host(guest, host, guest.address)


def test_ps_shows_a_qp_and_qp_fatal_flushes_its_receive(guest, host):
    peer = Peer(host, target=True)
    job = guest.start(f"printf '%s\\n' '{peer.cards[0]}' 1 |"
                      f"net_peer --address=::ffff:{guest.address}")
    job.wait_for_output("connected")
    card, = [process for process in json.loads(host.softhca("ps", "--json").stdout)["processes"]
             if process["pid"] == guest.card.pid]
    qp, = [qp for qp in card["qps"] if qp["type"] == "RC"]
    assert (qp["qpn"], qp["state"], qp["peer_qpn"]) == (int(job.output.split()[1]), "RTS", peer.qpn)
    assert card["regions"]
    host.softhca("fault", f"qp-fatal,qp={qp['qpn']},pid={guest.card.pid}")
    assert "failed: Work Request Flushed Error" in job.wait(False, 60)


def test_the_guest_learns_that_a_host_program_was_killed(guest, host):
    server = serve_on_host(host, f"rping -s -a {host.ipv4} -C 1000000")
    before = host.counters("card")["sent_messages"]
    client = guest.start(f"rping -c -a {host.ipv4} -C 1000000")
    client.wait_for(lambda: host.counters("card")["sent_messages"] > before + 10)
    server.send_signal(signal.SIGKILL)
    client.wait_for(lambda: "DISCONNECT EVENT" in client.output, 60)
