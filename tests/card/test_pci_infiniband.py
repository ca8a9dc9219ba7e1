"""`softhca pci --link-layer infiniband` under a small driver, with programs and other cards."""
import contextlib
import ipaddress
import signal
import struct
import subprocess

import pytest

from card_peer import SIZE, Program, pattern
from pci_driver import (
    A0_STEERING, CONFIG, EQ, KEY, MLX, READ, SEND, SIGNALED, UD, WRITE, Driver, Qp, inline, layout,
    pointer, remote)
from processes import wait_until

SPECIAL, QKEY, GSI_QKEY, GRH, PERMISSIVE = 0x100, 0x1111, 0x80010000, 40, 0xffff
SUBNET, ADMINISTRATION, PERFORMANCE, VENDOR, DIRECTED = 0x01, 0x03, 0x04, 0x09, 0x81
GET, SET, RESPONSE = 0x01, 0x02, 0x81
DESCRIPTION, NODE_INFO, PORT_INFO, PKEYS, MEMBER = 0x10, 0x11, 0x15, 0x16, 0x38
DOWN, INIT, ACTIVE = 1, 2, 4
VL15, OWN_SOURCE = 1 << 17, 1 << 16
BROADCAST = ipaddress.ip_address("ff12:401b:ffff::ffff:ffff")


def mad(kind, method, attribute, *fields):
    version = 2 if kind == ADMINISTRATION else 1
    return bytes(layout((0, "BBBB4xQH", 1, kind, version, method, 77, attribute), *fields)[:256])


class Card(Driver):
    """Its port is closed, and its QP0 and QP1 are ready."""

    def __init__(self, fabric, number, *options):
        path = fabric.directory / f"card{number}"
        self.process = fabric.spawn("softhca", "pci", "--socket", path, "--fabric", fabric.path,
                                    "--mac", f"02:00:00:00:01:{number:02}", *options)
        self.gid = ipaddress.ip_address(f"fe80::ff:fe00:1{number:02}").packed
        super().__init__(path)
        self.open(profile=A0_STEERING)
        self.command("MAP_EQ", EQ, given=1 << 9)
        self.command("CONF_SPECIAL_QP", SPECIAL)
        self.special = [Qp(self, MLX, fields=[(168, "I", qkey)], number=number).connect()
                        for number, qkey in ((SPECIAL, 0), (SPECIAL + 2, GSI_QKEY))]
        self.buffer = self.allocate(SIZE)

    def ask_port(self, request):
        """Returns the status and the data."""
        self.command("MAD_IFC", 1, 3, request)
        return struct.unpack(">4xH58x64s", self.get(self.outbox, 128))

    def port(self):
        """Its LID and state."""
        lid, state = struct.unpack_from(">16xH14xB", self.ask_port(mad(SUBNET, GET, PORT_INFO))[1])
        return lid, state & 0xf

    def await_event(self, kind, subtype):
        while (entry := self.eq.take())[1:4:2] != bytes([kind, subtype]):
            pass
        return entry

    def come_up(self):
        self.command("INIT_PORT", 1)
        self.await_event(9, ACTIVE)
        self.lid = self.port()[0]
        return self

    def post_built(self, qpn, lid, payload, flags=None, pkey=0xffff, words=72):
        headers = struct.pack(">BBHHH BxHII II", 0 if qpn else 0xf0, 0x52, lid, words,
                              PERMISSIVE * (lid == PERMISSIVE), 0x64, pkey, qpn, 0,
                              GSI_QKEY * qpn, qpn)
        if flags is None:
            flags = 0 if qpn else VL15 | OWN_SOURCE * (lid == PERMISSIVE)
        qp = self.special[qpn]
        self.put(self.buffer, payload)
        qp.post(SEND, inline(headers) + pointer(self.buffer, 260), SIGNALED | flags)
        return qp.cq.syndrome()

    def exchange(self, qpn, lid, request):
        """Returns the response's CQE and bytes."""
        buffer = self.special[qpn].post_receive()
        assert self.post_built(qpn, lid, request) == 0
        return self.special[qpn].cq.take(), self.get(buffer + GRH, 256)

    def ud_qp(self, *fields):
        return Qp(self, UD, fields=[(168, "I", QKEY), *fields]).connect()

    def send_datagram(self, qp, lid, qpn, data, gid=None, level=0):
        address = struct.pack(">B4xBH4xB3x16sII8x", 1, 0x80 * bool(gid), lid, level << 4,
                              gid or b"", qpn, QKEY)
        qp.post(SEND, address + pointer(self.put(self.allocate(), data), len(data)))
        assert qp.cq.syndrome() == 0

    def join_broadcast(self):
        request = mad(ADMINISTRATION, SET, MEMBER, (56 + 48, "B", 1),
                      (48, "Q16s16s", 0x10003, BROADCAST.packed, self.gid))
        response = self.exchange(1, 1, request)[1]
        assert response[3:6] == b"\x81\0\0"
        return int.from_bytes(response[56 + 36:][:2], "big")


@pytest.fixture
def fabric(make_fabric):
    return make_fabric("infiniband")


@pytest.fixture
def make_card(fabric):
    with contextlib.ExitStack() as stack:
        cards = []

        def make(*options):
            cards.append(Card(fabric, len(cards), *options))
            return stack.enter_context(contextlib.closing(cards[-1]))

        yield make
    for card in cards:
        if card.process.returncode is None:
            card.process.send_signal(signal.SIGTERM)
            card.process.wait()


@pytest.fixture
def card(make_card):
    return make_card().come_up()


def host_lid(fabric):
    return int(fabric.run("ibv_devinfo").stdout.split("port_lid:")[1].split()[0])


def test_it_needs_a_fabric_and_a_guid_of_its_own(fabric, card):
    command = ["pci", "--socket", "s", "--mac", "02:00:00:00:01:00"]
    assert "needs --fabric" in fabric.softhca(*command, check=False).stderr
    assert "another card of the fabric has the GUID" in fabric.softhca(
        *command, "--fabric", fabric.path, check=False).stderr
    assert card.port() == (card.lid, ACTIVE)


def test_the_link_follows_the_driver_and_fault_rules(fabric, make_card):
    card = make_card("--model", "connectx")
    card.command("QUERY_PORT", 1)
    assert card.get(card.outbox, 1) == b"\1" and card.read(CONFIG, 10, 2) == b"\x06\x0c"
    assert card.port()[1] == DOWN
    card.come_up()
    node = card.ask_port(mad(SUBNET, GET, NODE_INFO))[1]
    assert node[20:28] == card.gid[8:] and node[30:32] == b"\x67\x3c"
    for change, state in [(lambda: fabric.softhca("fault", "port-down"), DOWN),
                          (lambda: fabric.softhca("fault", "port-up"), ACTIVE),
                          (lambda: card.command("CLOSE_PORT", 1), DOWN)]:
        change()
        card.await_event(9, state)
        wait_until(lambda: card.port() == (card.lid, state), "the port")


def test_a_card_takes_over_the_link_of_one_that_was_killed(fabric, card):
    card.process.send_signal(signal.SIGKILL)
    card.process.wait(check=False)
    holder = Program(fabric, "ud")  # it takes the card's member number
    with contextlib.closing(Card(fabric, 0)) as successor:
        assert successor.come_up().lid == card.lid
        qp = successor.ud_qp()
        buffer = qp.post_receive()
        holder.do(f"lid {card.lid}", f"connect :: {qp.number} 0 0", "fill 1", "send 9", "wait")
        assert qp.cq.syndrome() == 0 and successor.get(buffer + GRH, 9) == pattern(1, 9)


def test_rc_with_a_program_by_lid(fabric, card):
    program = Program(fabric, "rc")
    qp = Qp(card, fields=[(20, "I", program.qpn), (30, "H", host_lid(fabric))]).connect()
    program.do(f"lid {card.lid}", f"connect :: {qp.number} {card.buffer} {KEY}", "fill 1")
    target = remote(program.buffer, program.key) + pointer(card.buffer, SIZE)
    qp.post(READ, target)
    assert qp.cq.syndrome() == 0 and card.get(card.buffer, SIZE) == pattern(1)
    card.put(card.buffer, pattern(2))
    qp.post(WRITE, target)
    assert qp.cq.syndrome() == 0 and program.contents() == pattern(2)
    assert program.do("fill 3", f"write {SIZE}", "wait").startswith("success")
    assert card.get(card.buffer, SIZE) == pattern(3)


def test_a_datagram_tells_its_source_and_has_a_grh_only_if_asked(card, make_card):
    other = make_card().come_up()
    sender, receiver = card.ud_qp(), other.ud_qp()
    for gid in None, other.gid:
        buffer = receiver.post_receive()
        card.send_datagram(sender, other.lid, receiver.number, b"hello", gid, level=11)
        assert struct.unpack_from(">8xIBxH4xI", receiver.cq.take()) == (
            bool(gid) << 31 | sender.number, 11 << 4, card.lid, GRH + 5)
        assert other.get(buffer + 8, 37) == (card.gid + gid if gid else bytes(32)) + b"hello"


def test_multicast_reaches_the_ports_that_have_joined(fabric, card, make_card):
    member, stranger = make_card().come_up(), make_card().come_up()
    qps = {each: each.ud_qp() for each in (card, member, stranger)}
    buffers = {each: qp.post_receive() for each, qp in qps.items()}
    for each, qp in qps.items():
        each.attach(BROADCAST.packed, qp)
    sender = card.ud_qp()
    card.send_datagram(sender, member.join_broadcast(), 0xffffff, b"first", BROADCAST.packed)
    card.send_datagram(sender, stranger.lid, qps[stranger].number, b"later")
    for each, expected in (card, b"first"), (member, b"first"), (stranger, b"later"):
        assert qps[each].cq.syndrome() == 0 and each.get(buffers[each] + GRH, 5) == expected


def test_qp0_reaches_the_switch_by_lid_and_by_a_directed_route(card):
    entry, response = card.exchange(0, 1, mad(SUBNET, GET, NODE_INFO))
    assert response[3] == RESPONSE and response[66] == 2 and entry[14:16] == b"\0\1"
    directed = mad(DIRECTED, GET, NODE_INFO, (6, "BB", 1, 1), (32, "HH", PERMISSIVE, PERMISSIVE),
                   (129, "B", 1))
    entry, response = card.exchange(0, PERMISSIVE, directed)
    assert response[3:8] == b"\x81\x80\0\1\1" and response[66] == 2
    assert entry[14:16] == b"\xff\xff"


def test_the_port_answers_for_its_agents_and_passes_on_the_rest(card, make_card):
    other = make_card().come_up()
    other.command("SET_NODE", given=layout((0, "5s", b"named")))
    assert card.exchange(0, other.lid, mad(SUBNET, GET, DESCRIPTION))[1][64:70] == b"named\0"
    assert card.exchange(1, other.lid, mad(PERFORMANCE, GET, 1))[1][3:6] == b"\x81\0\0"
    buffer = other.special[1].post_receive()
    assert card.post_built(1, other.lid, mad(VENDOR, GET, 5)) == 0
    assert struct.unpack_from(">4xIIBxH", other.special[1].cq.take()) == (0, 1, 5 << 4, card.lid)
    assert other.get(buffer + GRH, 256) == mad(VENDOR, GET, 5)
    assert other.ask_port(mad(VENDOR, GET, 5))[0] == 0x0c


def test_a_managers_changes_come_as_events_and_partitions_hold(fabric, card, make_card):
    manager = make_card().come_up()
    for each, second in (card, 0x0005), (manager, 0x8005):
        table = mad(SUBNET, SET, PKEYS, (64, "HHH", 0xffff, second, 0x8006 + each.lid))
        assert manager.exchange(0, each.lid, table)[1][4:6] == bytes(2)
        assert each.await_event(0x1d, PKEYS)[7] == 1
    receiver = card.ud_qp((27, "B", 1))
    buffer = receiver.post_receive()
    for index in 0, 2, 1:
        manager.send_datagram(manager.ud_qp((27, "B", index)), card.lid, receiver.number,
                              bytes([index]))
    assert receiver.cq.take()[7] == 1 and card.get(buffer + GRH, 1) == b"\1"
    assert fabric.counters("card")["pkey_violations"] == 2

    card.special[1].post_receive()
    assert manager.post_built(1, card.lid, mad(VENDOR, GET, 5), pkey=0x8005) == 0
    assert card.special[1].cq.take()[7] == 1

    info = card.ask_port(mad(SUBNET, GET, PORT_INFO))[1]
    card.ask_port(mad(SUBNET, SET, PORT_INFO, (64, "64s", info), (80, "H", 99), (96, "H", 0)))
    assert struct.unpack_from(">8xHHI", card.await_event(0x1d, PORT_INFO)) == (1, 99, 4)
    manager.special[1].post_receive()
    assert card.post_built(1, manager.lid, mad(VENDOR, GET, 5)) == 0
    assert manager.special[1].cq.take()[14:16] == b"\0\x63"


def test_without_a_manager_the_port_waits_and_may_claim_to_be_one(make_card):
    card = make_card("--sm", "external")
    card.command("INIT_PORT", 1)
    assert card.port() == (0, INIT)
    for capabilities in 2, 0:
        card.command("SET_PORT", 1, 0, layout((4, "I", capabilities)))
        assert card.ask_port(mad(SUBNET, GET, PORT_INFO))[1][23] & 2 == capabilities


@pytest.mark.parametrize("mistake, why", [
    (dict(words=71), "with the LRH's length"),
    (dict(flags=OWN_SOURCE), "a source LID of the driver's"), (dict(flags=1), "forced loopback")])
def test_bad_packets_of_the_driver_are_explained(card, mistake, why):
    assert card.post_built(1, 1, mad(ADMINISTRATION, GET, 1), **mistake) == 2
    card.process.wait_for_output(why)


def test_a_packet_on_the_wrong_lane_is_lost_without_an_error(fabric, card):
    assert card.post_built(0, 1, mad(SUBNET, GET, NODE_INFO), flags=0) == 0
    assert card.post_built(1, 1, mad(ADMINISTRATION, GET, 1), flags=VL15) == 0
    assert fabric.counters("card")["port_xmit_discards"] == 2


def test_a_capture_holds_infiniband_packets(fabric, make_card):
    card = make_card("--pcap", "card.pcap").come_up()
    card.exchange(0, 1, mad(SUBNET, GET, NODE_INFO))
    fields = subprocess.check_output(
        ["tshark", "-r", fabric.directory / "card.pcap", "-T", "fields",
         "-e", "infiniband.lrh.dlid", "-e", "infiniband.mad.method"],
        text=True, stderr=subprocess.DEVNULL)
    assert fields.split() == ["1", "0x01", str(card.lid), "0x81"]
