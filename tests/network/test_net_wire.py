"""What we put on the wire, judged by tshark; and what we do with packets made by hand."""
import contextlib
import random
import socket
import struct
import subprocess

import pytest

import roce
from machines import Peer, connect, make_connection, run_rounds
from processes import wait_until
from roce import ETHERNET_SIZE, HandmadePeer, Sniffer

ACKED, NAK_SEQUENCE, NAK_ACCESS = 0x1f, 0x60, 0x62
BUFFER_SIZE = 16 * 65536


@contextlib.contextmanager
def capture(cluster):
    frames = []
    cluster.show_single_packets()
    with Sniffer(cluster.switch, cluster.a.host.port, frames.append):
        yield frames
    frames[:] = filter(roce.is_roce, frames)


def test_tshark_finds_nothing_malformed_and_every_icrc_is_right(cluster, tmp_path):
    a, b = cluster.a, cluster.b
    with capture(cluster) as frames:
        for operation in "send", "write", "read", "add":
            run_rounds(make_connection(a, b, operation=operation, size=20002), 1)
        for program, address in ("ibv_uc_pingpong", a.ipv4), ("ibv_ud_pingpong", a.ipv6):
            cluster.pair(program, "-e", "-n", 3, "-g", a.gid_index(address))
        server = a.start_listener("rping", "-s", "-C", 2)
        b.run("rping", "-c", "-a", a.ipv4, "-C", 2)
        server.wait()

    for frame in frames:
        assert frame[-4:] == roce.icrc(frame[ETHERNET_SIZE:-4])

    roce.write_pcap(tmp_path / "roce.pcap", frames)
    # These guess at payloads, which here are arbitrary bytes.
    guessers = ["rpcordma", "smb_direct", "iser", "nvme-rdma", "smc", "infiniband_sdp", "lnet",
                "fcoib"]
    rows = [line.split("\t") for line in subprocess.run(
        ["tshark", "-r", tmp_path / "roce.pcap", *(f"--disable-protocol={p}" for p in guessers),
         "-Tfields", "-e_ws.malformed", "-einfiniband.bth.opcode", "-eip.id", "-e_ws.col.Info"],
        capture_output=True, text=True, check=True).stdout.splitlines()]
    assert len(rows) == len(frames) and not [row for row in rows if row[0]]
    assert {int(row[1]) for row in rows} >= {0, 1, 2, 4, 6, 7, 8, 10, 12, 13, 14, 15, 16, 17, 18,
                                             20, 32, 33, 34, 100}
    assert {row[2] for row in rows} >= {"0x0000", "0x0001", "0x0004"}  # trains were among them
    for message in "ConnectRequest", "ConnectReply", "ReadyToUse", "DisconnectRequest":
        assert any(message in row[3] for row in rows)


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_the_ip_header_has_the_routes_hop_limit_and_the_paths_class(cluster, family):
    """Many programs pass a hop limit of 1, which Linux overrides."""
    for machine, other in (cluster.a, cluster.b), (cluster.b, cluster.a):
        machine.host.configure(
            f"ip route add {getattr(other, family)} dev {machine.host.interface} hoplimit 7")
    with capture(cluster) as frames:
        run_rounds(connect(*(
            Peer(machine, getattr(machine, family), target=machine is cluster.b, size=8192,
                 hop_limit=1, traffic_class=0x68) for machine in (cluster.a, cluster.b))), 1)
    headers = [frame[ETHERNET_SIZE:] for frame in frames]
    if family == "ipv4":
        assert {(ip[8], ip[1]) for ip in headers} == {(7, 0x68)}
    else:
        assert {(ip[7], (ip[0] << 4 | ip[1] >> 4) & 0xff) for ip in headers} == {(7, 0x68)}


@pytest.fixture
def target(cluster):
    return Peer(cluster.a, target=True)


@pytest.fixture
def requester(cluster, target):
    with contextlib.closing(HandmadePeer(cluster.b.host, cluster.a.ipv4)) as peer:
        target.connect([peer.card])
        yield peer


def reth(target, offset, length):
    return struct.pack(">QII", (target.buffer + offset) % 2**64, target.rkey, length)


def test_bad_packets_are_counted_and_dropped(cluster, target, requester):
    write = roce.WRITE_ONLY, target.qpn, 0, reth(target, 0, 8) + b"spoiled!"
    good = requester.make(*write)
    requester.send(good[:-5] + b"?" + good[-4:])
    for malformed in b"", good[:15], good[:24], good[:-1], requester.make(0x1f, target.qpn, 0):
        requester.send(malformed)
    requester.send(requester.make(roce.SEND_ONLY, target.qpn ^ 0x800000, 0))
    with contextlib.closing(HandmadePeer(cluster.add_host(), cluster.a.ipv4)) as stranger:
        stranger.send(stranger.make(*write))
        wait_until(lambda: cluster.a.counters()["wrong_source"], "the stranger's packet")

    assert requester.ask(roce.READ_REQUEST, target.qpn, 0, reth(target, 0, 8)) == (
        roce.READ_RESPONSE_ONLY, 0, ACKED, bytes(8))
    counters = cluster.a.counters()
    assert [counters[name] for name in ("icrc_errors", "port_rcv_errors", "no_receiver",
                                        "wrong_source")] == [1, 5, 1, 1]


def test_gaps_are_refused_and_duplicates_answered_again(target, requester):
    add = struct.pack(">QIQQ", target.buffer, target.rkey, 5, 0)
    for psn, original in (0, 0), (1, 5), (0, 0), (1, 5):
        assert requester.ask(roce.FETCH_ADD, target.qpn, psn, add) == (
            roce.ATOMIC_ACK, psn, ACKED, struct.pack(">Q", original))
    assert requester.ask(roce.FETCH_ADD, target.qpn, 3, add) == (roce.ACK, 2, NAK_SEQUENCE, b"")
    for _ in range(2):
        assert requester.ask(roce.READ_REQUEST, target.qpn, 2, reth(target, 0, 8)) == (
            roce.READ_RESPONSE_ONLY, 2, ACKED, struct.pack("=Q", 10))


@pytest.mark.parametrize("offset", [-4, BUFFER_SIZE - 4, 2**63])
@pytest.mark.parametrize("opcode, payload", [(roce.WRITE_ONLY, bytes(8)), (roce.READ_REQUEST, b"")])
def test_nothing_outside_a_region_is_touched(target, requester, opcode, payload, offset):
    assert requester.ask(opcode, target.qpn, 0, reth(target, offset, 8) + payload) == (
        roce.ACK, 0, NAK_ACCESS, b"")
    assert target.process.returncode is None


def test_nonsense_with_a_right_icrc_harms_no_other_connection(cluster, target, requester):
    listener = cluster.a.start_listener("rping", "-s", "-C", 1)
    chance = random.Random(1)
    for count in range(2000):
        mad = bytes([1, 7, 2, 3, *bytes(12), 0, 0x10 + count % 9]) + chance.randbytes(238)
        requester.send(requester.make(0x64, 1, 0, struct.pack(">II", 0x80010000, 1) + mad))
        requester.send(requester.make(count % 256, chance.choice([0, 1, target.qpn, 0xffffff]),
                                      chance.randrange(4), chance.randbytes(4 * (count % 20))))
    third = cluster.add_machine()
    third.run("rping", "-c", "-a", cluster.a.ipv4, "-C", 1)
    listener.wait()
    assert target.process.returncode is None and cluster.a.counters()["port_rcv_errors"] > 0


def test_a_listener_on_loopback_cannot_be_named_from_the_network(cluster, requester):
    cluster.a.start_listener("rping", "-s", "-a", "127.0.0.1", "-p", 7000)
    request = bytearray(256)
    struct.pack_into(">4B12xH6xI4xQ", request, 0, 1, 7, 2, 3, 0x10, 1, 0x01060000 + 7000)
    request[24 + 50] = 3 << 4  # the path MTU
    for at, host in (56, cluster.b), (72, cluster.a):
        request[24 + at + 10:24 + at + 16] = b"\xff\xff" + socket.inet_aton(host.ipv4)
    request[24 + 141] = 4 << 4  # the IP version, in the private data
    request[24 + 172:24 + 176] = socket.inet_aton("127.0.0.1")
    requester.send(requester.make(0x64, 1, 0, struct.pack(">II", 0x80010000, 1) + request))
    kind, reason = struct.unpack_from(">H16xH", requester.socket.recv(1000), 20 + 16)
    assert (kind, reason) == (0x12, 8)  # REJ: invalid service


def test_numbers_and_keys_are_not_predictable(cluster):
    cards = [card.split() for _ in range(4) for card in Peer(cluster.a, connections=8).cards]
    for column in 1, 4:  # QP numbers, remote keys
        values = [int(card[column]) for card in cards]
        assert len({after - before for before, after in zip(values, values[1:])}) > 20
