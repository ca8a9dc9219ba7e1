"""`softhca pci --fabric` under a small driver, with programs of the host and other cards."""
import contextlib
import ipaddress
import json
import os
import signal
import struct
import time
from pathlib import Path

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import ICMPv6ND_NA, ICMPv6ND_NS, ICMPv6NDOptDstLLAddr, IPv6
from scapy.layers.l2 import ARP, Dot1Q, Ether

from card_peer import SIZE, Program, pattern
from machines import gid_of, lone_machine
from network import Unavailable
from pci_driver import (
    KEY, MLX, RC, READ, SEND, SIGNALED, SOLICITED, UC, UD, WRITE, Driver, Qp, datagram, layout,
    pointer, remote)
from processes import wait_until

HOST, HOST_MAC, EVERYBODY = "192.0.2.1", "02:00:00:00:00:01", "ff:ff:ff:ff:ff:ff"
GROUP, GROUP_MAC = "239.1.2.3", "01:00:5e:01:02:03"
GRH, QKEY, GSI_QKEY, ANY_QP = 40, 0x1111, 0x80010000, 0xffffff
RAW, FETCH_ADD, ERR = SIGNALED | SOLICITED, 0x12, 6
FLUSHED, REMOTE_ACCESS, NO_ANSWER = 0x05, 0x13, 0x15
REQ, REJ, REP, RTU, DREQ, DREP, SIDR_REQ, SIDR_REP = 0x10, *range(0x12, 0x19)
IMPATIENT = (32, "B", 13 << 3)  # a timeout of 34 ms


def gid(address):
    return ipaddress.ip_address(gid_of(address)).packed


def octets(mac):
    return bytes.fromhex(mac.replace(":", ""))


class Card(Driver):
    """A started card on a machine's fabric."""

    def __init__(self, machine, number, *options):
        self.address, self.mac = f"192.0.2.{100 + number}", f"02:00:00:00:01:{number:02}"
        path = machine.directory / f"card{number}"
        self.process = machine.spawn("softhca", "pci", "--socket", path, "--mac", self.mac,
                                     "--fabric", machine.path, *options)
        super().__init__(path)
        self.start(mac=octets(self.mac), gid=gid(self.address))
        self.buffer = self.allocate(SIZE)

    def raw_qp(self):
        qp = Qp(self, MLX).connect()
        for mac in self.mac, EVERYBODY:
            self.steer(octets(mac), qp)
        return qp

    def send_frame(self, qp, frame):
        data = bytes(frame)
        qp.post(SEND, pointer(self.put(self.allocate(), data), len(data)), flags=RAW)
        assert qp.cq.take()[31] & 0x5f == 0x40 | SEND

    def take(self, qp, buffer):
        """What the next receive has put into its buffer."""
        entry = qp.cq.take()
        assert entry[31] & 0x5f == 1
        return self.get(buffer, int.from_bytes(entry[20:24], "big"))

    def ud_qp(self):
        return Qp(self, UD, fields=[(168, "I", QKEY)]).connect()

    def send_datagram(self, qp, address, mac, qpn, data):
        qp.post(SEND, datagram(gid(address), octets(mac), qpn, QKEY) +
                pointer(self.put(self.buffer, data), len(data)))


class Connection:
    """RC between a card and a program."""

    def __init__(self, machine, card, fields=(), **arguments):
        self.card, self.program = card, Program(machine, "rc", **arguments)
        self.qp = Qp(card, RC, fields=fields).connect(self.program.qpn, gid(HOST), octets(HOST_MAC))
        self.program.do(f"connect {gid_of(card.address)} {self.qp.number} {card.buffer} {KEY}")

    def post(self, opcode, size=SIZE):
        """From the card. Returns the syndrome."""
        target = b"" if opcode == SEND else remote(self.program.buffer, self.program.key)
        self.qp.post(opcode, target + pointer(self.card.buffer, size))
        return self.qp.cq.syndrome()

    def check_writes(self, seed):
        self.card.put(self.card.buffer, pattern(seed))
        assert self.post(WRITE) == 0 and self.program.contents() == pattern(seed)
        assert self.program.do(f"fill {seed + 1}", f"write {SIZE}", "wait").startswith("success")
        assert self.card.get(self.card.buffer, SIZE) == pattern(seed + 1)


@pytest.fixture
def machine(build):
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(lone_machine(build))
        except Unavailable as reason:
            pytest.skip(str(reason))
        yield made


@pytest.fixture
def make_card(machine):
    cards = []

    def make(*options):
        cards.append(Card(machine, len(cards) + 1, *options))
        return cards[-1]

    yield make
    for made in cards:
        made.close()
        if made.process.returncode != -signal.SIGKILL:
            made.process.send_signal(signal.SIGTERM)
            made.process.wait()


@pytest.fixture
def card(make_card):
    return make_card()


def assert_idle(process):
    """It neither runs nor wakes for a while."""
    def use():
        status = Path(f"/proc/{process.pid}/status").read_text()
        times = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
        return times, [line for line in status.splitlines() if "ctxt_switches" in line]

    def rests():
        before = use()
        time.sleep(0.4)
        return use() == before

    wait_until(rests, "the card to rest", 20)


@pytest.mark.parametrize("other", ["--cable", "--tap"])
def test_a_fabric_excludes_other_links(fabric, other):
    result = fabric.softhca("pci", "--socket", "s", "--fabric", "f", other, "x", check=False)
    assert result.returncode == 2 and "the card has one port" in result.stderr


@pytest.mark.parametrize("options", [[], ["--strict"], ["--zero-copy"], ["--net", "roce0"]])
def test_rc_both_ways(machine, card, options):
    link = Connection(machine, card, options=options)
    program, qp = link.program, link.qp
    link.check_writes(1)

    program.do("fill 3")
    assert link.post(READ) == 0 and card.get(card.buffer, SIZE) == pattern(3)
    card.put(card.buffer, pattern(4))
    assert program.do(f"read {SIZE}", "wait") == f"success, {SIZE}"
    assert program.contents() == pattern(4)

    card.put(card.buffer, pattern(5))
    program.do(f"receive {SIZE}")
    assert link.post(SEND, 5001) == 0 and program.do("wait") == "success, 5001"
    assert program.contents(5001) == pattern(5, 5001)
    buffer = qp.post_receive(SIZE)
    assert program.do("fill 6", "send 5001", "wait").startswith("success")
    assert card.take(qp, buffer) == pattern(6, 5001)

    card.put(card.buffer, struct.pack("=Q", 41))
    assert program.do("add 8", "wait") == "success, 8"
    assert card.get(card.buffer, 8) == struct.pack("=Q", 42)
    qp.post(FETCH_ADD, remote(program.buffer, program.key) + struct.pack(">QQ", 9, 0) +
            pointer(card.buffer, 8))
    assert qp.cq.syndrome() == 0 and program.contents(8) == struct.pack("=Q", 50)
    assert card.process.stderr == program.process.stderr == ""
    assert machine.counters("card")["retransmissions"] == 0


def test_the_ports_mtu_limits_only_frames_that_are_not_roce(machine, card):
    card.command("SET_PORT", 0x001, 1, layout((3, "B", 1), (6, "H", 600)))
    Connection(machine, card).check_writes(1)
    card.send_frame(card.raw_qp(), Ether(src=card.mac, dst=EVERYBODY, type=0x88b5) / bytes(600))
    card.process.wait_for_output("loses a frame")


def test_ud_both_ways(machine, card):
    program, qp = Program(machine, "ud"), card.ud_qp()
    program.do(f"connect {gid_of(card.address)} {qp.number} 0 0", "receive 2000")
    card.send_datagram(qp, HOST, HOST_MAC, program.qpn, pattern(1, 999))
    assert qp.cq.syndrome() == 0 and program.do("wait") == f"success, {GRH + 999}"
    got = program.contents(GRH + 999)
    assert (IP(got[20:]).src, IP(got[20:]).dst, got[GRH:]) == (card.address, HOST, pattern(1, 999))

    buffer = qp.post_receive()
    assert program.do("fill 2", "send 999", "wait").startswith("success")
    got = card.take(qp, buffer)
    assert (IP(got[20:]).src, IP(got[20:]).dst, got[GRH:]) == (HOST, card.address, pattern(2, 999))


def test_multicast_reaches_each_member_once(machine, make_card):
    cards, program = [make_card(), make_card()], Program(machine, "ud")
    qps = [card.ud_qp() for card in cards]
    sender = cards[0].ud_qp()
    for card, qp in zip(cards, qps):
        card.attach(gid(GROUP), qp)
    buffers = [[qp.post_receive() for _ in range(2)] for qp in qps]
    program.do(f"connect {gid_of(GROUP)} {ANY_QP} 0 0", f"attach {gid_of(GROUP)}", "receive 2000")
    cards[0].send_datagram(sender, "239.1.2.4", "01:00:5e:01:02:04", ANY_QP, b"another group")
    assert sender.cq.syndrome() == 0
    cards[0].send_datagram(sender, GROUP, GROUP_MAC, ANY_QP, pattern(1, 100))
    assert program.do("wait") == f"success, {GRH + 100}"
    assert program.contents(GRH + 100)[GRH:] == pattern(1, 100)
    for card, qp, (first, _) in zip(cards, qps, buffers):
        assert card.take(qp, first)[GRH:] == pattern(1, 100)
    program.do("fill 2", "send 100")
    for card, qp, (_, second) in zip(cards, qps, buffers):
        assert card.take(qp, second)[GRH:] == pattern(2, 100)


def test_arp_is_answered_for_the_hosts_addresses_only(machine, card):
    qp, ether = card.raw_qp(), Ether(src=card.mac, dst=EVERYBODY)

    def question(address, op="who-has"):
        return ARP(op=op, hwsrc=card.mac, psrc=card.address, pdst=address)

    def check_answer(address):
        buffer = qp.post_receive()
        card.send_frame(qp, ether / question(address))
        assert card.take(qp, buffer) == bytes(Ether(src=HOST_MAC, dst=card.mac) / ARP(
            op="is-at", hwsrc=HOST_MAC, psrc=address, hwdst=card.mac, pdst=card.address)).ljust(
                60, b"\0")

    check_answer(HOST)
    qp.post_receive()
    for unanswered in (question("192.0.2.7"), question(card.address), question(HOST, "is-at"),
                       question("0.0.0.0"), Dot1Q(vlan=5) / question(HOST)):
        card.send_frame(qp, ether / unanswered)
    card.command("NOP")
    assert not qp.cq.peek()

    qp = card.raw_qp()
    machine.host.configure(f"ip address flush dev {machine.host.interface}\n"
                           f"ip address add 192.0.2.7/24 dev {machine.host.interface}")
    check_answer("192.0.2.7")


@pytest.mark.parametrize("target, asker", [
    ("fd00::1", "fd00::101"), ("fe80::ff:fe00:1", "fe80::101"), ("fd00::1", "::")])
def test_neighbour_discovery_is_answered_for_the_hosts_addresses_only(card, target, asker):
    qp = card.raw_qp()
    buffer = qp.post_receive()
    for address in "fd00::7", f"::ffff:{HOST}", target:
        card.send_frame(qp, Ether(src=card.mac, dst="33:33:ff:00:00:01") /
                        IPv6(src=asker, dst="ff02::1:ff00:1") / ICMPv6ND_NS(tgt=address))
    assert card.take(qp, buffer) == bytes(
        Ether(src=HOST_MAC, dst=card.mac) /
        IPv6(src=target, dst="ff02::1" if asker == "::" else asker) /
        ICMPv6ND_NA(R=0, S=asker != "::", O=1, tgt=target) / ICMPv6NDOptDstLLAddr(lladdr=HOST_MAC))


def test_frames_go_between_cards_as_through_a_switch(make_card):
    a, b, c = cards = [make_card() for _ in range(3)]
    qps = {card: card.raw_qp() for card in cards}
    c.steer(octets(a.mac), qps[c])

    def check(sender, destination, size, receivers):
        frame = Ether(src=sender.mac, dst=destination, type=0x88b5) / pattern(size, size)
        buffers = {card: qps[card].post_receive() for card in receivers}
        sender.send_frame(qps[sender], frame)
        for card in receivers:
            assert card.take(qps[card], buffers[card]) == bytes(frame)

    check(a, b.mac, 100, [b])
    check(b, EVERYBODY, 200, [a, c])
    overheard = qps[c].post_receive()
    check(b, a.mac, 1500, [a])
    check(b, EVERYBODY, 300, [a])
    assert len(c.take(qps[c], overheard)) == 14 + 300


def connect_cards(a, b, service=RC, **options):
    ours, theirs = Qp(a, service, **options), Qp(b, service, **options)
    ours.connect(theirs.number, gid(b.address), octets(b.mac))
    theirs.connect(ours.number, gid(a.address), octets(a.mac))
    return ours


@pytest.mark.parametrize("opcode", [WRITE, READ])
def test_roce_between_cards_loses_nothing(machine, make_card, opcode):
    a, b, data = make_card(), make_card(), os.urandom(4 << 20)
    qp = connect_cards(a, b)
    here, there = a.allocate(len(data)), b.allocate(len(data))
    a.put(here, data) if opcode == WRITE else b.put(there, data)
    qp.post(opcode, remote(there) + pointer(here, len(data)))
    assert qp.cq.syndrome() == 0 and a.get(here, len(data)) == b.get(there, len(data)) == data
    assert machine.counters("card")["retransmissions"] == 0


def test_ps_counters_and_top_show_the_card(machine, card):
    link = Connection(machine, card)
    link.check_writes(1)
    processes = json.loads(machine.softhca("ps", "--json").stdout)["processes"]
    shown, = [process for process in processes if process["card"]]
    assert (shown["pid"], shown["cqs"], len(processes)) == (card.process.pid, [], 2)
    assert [(qp["qpn"], qp["device"], qp["type"], qp["state"], qp["peer_qpn"], qp["peer_gid"])
            for qp in shown["qps"]] == [
                (link.qp.number, "card", "RC", "RTS", link.program.qpn, gid_of(HOST))]
    assert [region["rkey"] for region in shown["regions"]] == [KEY]
    text = machine.softhca("ps").stdout
    assert f"pid {card.process.pid}  softhca  (a card)" in text
    assert f"QP {link.qp.number:#08x}  card  RC RTS " in text and f"region {KEY:#010x}" in text

    counters = machine.counters("card")
    assert (counters["sent_bytes"], counters["port_rcv_bytes"]) == (SIZE, SIZE)

    top = machine.spawn("softhca", "top", "--interval", "0.1")

    def shows_requests():
        assert link.post(WRITE, 8) == 0
        link.qp.stamp()
        return any(row[:1] == [str(card.process.pid)] and int(row[2])
                   for row in map(str.split, top.stdout.splitlines()[:-1]))

    top.wait_for(shows_requests)
    card.command("TO_RST", link.qp.number, 2)
    assert " card  RC" not in machine.softhca("ps").stdout


@pytest.mark.parametrize("rule", ["drop", "duplicate", "reorder", "corrupt", "delay=1ms"])
def test_packet_faults_strike_and_the_data_stays_right(machine, card, rule):
    link = Connection(machine, card, [(32, "B", 16 << 3)], env={"TIMEOUT": "16"})
    machine.softhca("fault", f"{rule},every=7,count=5,pid={card.process.pid}")
    link.check_writes(1)
    assert machine.counters("card")["injected_faults"] == 5
    assert machine.counters()["injected_faults"] == 0
    if rule in ("drop", "corrupt"):
        assert machine.counters("card")["retransmissions"]


def test_port_down_and_up(machine, card):
    link, qp = Connection(machine, card, [IMPATIENT]), card.raw_qp()
    card.command("MAP_EQ", card.eq.number, given=1 << 9)
    machine.softhca("fault", f"port-down,pid={card.process.pid}")
    assert card.eq.take()[1:4:2] == b"\x09\x01"
    assert link.post(WRITE, 8) == NO_ANSWER and machine.counters("card")["link_downed"] == 1
    qp.post_receive()
    card.send_frame(qp, Ether(src=card.mac, dst=EVERYBODY) / ARP(
        hwsrc=card.mac, psrc=card.address, pdst=HOST))
    card.command("NOP")
    assert not qp.cq.peek()
    machine.softhca("fault", "port-up")
    assert card.eq.take()[1:4:2] == b"\x09\x04"
    Connection(machine, card).check_writes(1)


def test_qp_fatal_strikes_the_qp_that_it_names(machine, card):
    struck, spared = Connection(machine, card), Connection(machine, card)
    struck.qp.post_receive()
    machine.softhca("fault", f"qp-fatal,qp={struck.qp.number},pid={card.process.pid}")
    assert card.eq.event() == (0x05, struck.qp.number)
    assert struck.qp.state() == ERR and struck.qp.cq.syndrome() == FLUSHED
    spared.check_writes(1)


def test_an_injected_error_fails_a_request(machine, card):
    link = Connection(machine, card)
    machine.softhca("fault", f"error=rem_access_err,op=read,pid={card.process.pid}")
    link.check_writes(1)
    assert link.post(READ) == REMOTE_ACCESS
    assert "fault rule" in card.process.stderr


@pytest.mark.parametrize("side", ["{card}", "{program}", "192.0.2.101"])
def test_a_partition_cuts_both_directions(machine, card, side):
    links = [Connection(machine, card, [IMPATIENT], env={"TIMEOUT": "13"}) for _ in range(2)]
    for link in links:
        machine.softhca("fault", "partition=" + side.format(card=card.process.pid,
                                                            program=link.program.process.pid))
    assert links[0].post(WRITE, 8) == NO_ANSWER
    assert links[1].program.do("write 8", "wait").startswith("transport retry counter exceeded")
    machine.softhca("fault", "clear")
    Connection(machine, card).check_writes(1)


def test_a_partition_spares_traffic_within_the_card(machine, card):
    qp = connect_cards(card, card)
    machine.softhca("fault", f"partition={card.process.pid}")
    qp.post(WRITE, remote(card.buffer) + pointer(0, 8))
    assert qp.cq.syndrome() == 0
    assert machine.counters("card")["injected_faults"] == 0


def test_a_partition_by_process_cuts_frames_between_cards(machine, make_card):
    a, b = make_card(), make_card()
    sender, receiver = a.raw_qp(), b.raw_qp()
    receiver.post_receive()
    machine.softhca("fault", f"partition={a.process.pid}")
    a.send_frame(sender, Ether(src=a.mac, dst=b.mac, type=0x88b5))
    wait_until(lambda: machine.counters("card")["injected_faults"], "the frame to be cut off", 20)
    assert not receiver.cq.peek()


def test_rules_that_need_a_process_leave_the_card_alone(machine, make_card):
    a, b = make_card(), make_card()
    qp = connect_cards(a, b)
    machine.softhca("fault", "cq-fatal", "srq-fatal", "device-fatal", "fail=ibv_post_send")
    qp.post(WRITE, remote(b.buffer) + pointer(0, 8))
    assert qp.cq.syndrome() == 0


def test_an_idle_card_sleeps(machine, card):
    assert_idle(card.process)
    Connection(machine, card).check_writes(1)
    assert_idle(card.process)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_lost_program_does_not_hold_up_the_card(machine, card, number):
    lost, other = Connection(machine, card, [IMPATIENT]), Connection(machine, card)
    lost.check_writes(1)
    flood = Qp(card, UC).connect(lost.program.qpn, gid(HOST), octets(HOST_MAC))
    lost.program.process.send_signal(number)
    flood.post(WRITE, remote(0) + pointer(0, 8 << 20))
    other.check_writes(3)
    assert flood.cq.syndrome() == 0 and lost.post(WRITE) == NO_ANSWER
    assert machine.counters("card")["port_xmit_discards"]
    assert_idle(card.process)


def test_a_stopped_card_does_not_hold_up_another(machine, make_card):
    a, b = make_card(), make_card()
    flood, link = connect_cards(a, b, UC), Connection(machine, a)
    b.process.send_signal(signal.SIGSTOP)
    flood.post(WRITE, remote(0) + pointer(0, 8 << 20))
    link.check_writes(1)
    assert flood.cq.syndrome() == 0
    assert_idle(a.process)
    b.process.send_signal(signal.SIGCONT)


def test_a_killed_card_is_explained(machine, card):
    link = Connection(machine, card, env={"TIMEOUT": "16"})
    link.check_writes(1)
    card.process.send_signal(signal.SIGKILL)
    card.process.wait(check=False)
    assert link.program.do("write 8", "wait").startswith("transport retry counter exceeded")
    assert f"was in pid {card.process.pid}, which has ended" in link.program.process.stderr
    assert "--net" not in link.program.process.stderr


def test_a_missing_qp_of_a_card_is_explained(machine, card):
    program = Program(machine, "rc", env={"TIMEOUT": "10"})
    program.do(f"connect {gid_of(card.address)} 0x99 0 0", "write 8", "wait")
    assert "no answer from QP 0x99 of the card at" in program.process.stderr


def test_a_guest_cannot_pose_as_the_host(machine, card):
    program, qp = Program(machine, "ud"), card.raw_qp()
    program.do(f"connect {gid_of(card.address)} 1 0 0", "receive 2000")
    for source, size in (HOST, 4), (card.address, 8):
        card.send_frame(qp, roce_datagram(card, program.qpn, QKEY, bytes(size), source))
    assert program.do("wait") == f"success, {GRH + 8}"


def roce_datagram(card, qpn, qkey, data, source=None):
    return (Ether(src=card.mac, dst=HOST_MAC) / IP(src=source or card.address, dst=HOST) /
            UDP(sport=0xc000, dport=4791, chksum=0) / BTH(opcode=0x64, dqpn=qpn) /
            (struct.pack(">II", qkey, 1) + data))


class Manager:
    """The guest's end of the connection manager's protocol, on QP1."""

    ID, QPN = 0x1234, 0x77

    def __init__(self, card):
        card.command("CONF_SPECIAL_QP", 0x100)
        self.card, self.sender = card, Qp(card, MLX).connect()
        card.numbers = iter(range(0x102, 0x110))
        self.qp = Qp(card, MLX, fields=[(168, "I", GSI_QKEY)]).connect()
        self.buffers = [self.qp.post_receive() for _ in range(8)]

    def send(self, kind, body):
        mad = struct.pack(">4B4xQH6x", 1, 7, 2, 3, 99, kind) + body.ljust(232, b"\0")
        self.card.send_frame(self.sender, roce_datagram(self.card, 1, GSI_QKEY, mad))

    def addresses(self):
        return struct.pack(">xBH12x4s12x4s", 4 << 4, 5555, gid(self.card.address)[12:],
                           gid(HOST)[12:])

    def request(self, port):
        self.send(REQ, struct.pack(
            ">I4xQ16xIIxxxBxxxBHBB4x16s16s5xBxB44x", self.ID, 0x1060000 | port, self.QPN << 8 | 1,
            1, 20 << 3, 20 << 3 | 7, 0xffff, 3 << 4 | 7, 15 << 4, gid(self.card.address),
            gid(HOST), 64, 20 << 3) + self.addresses())

    def receive(self):
        """The kind of the next message, its transaction and its body."""
        got = self.card.take(self.qp, self.buffers.pop(0))
        assert (IP(got[20:]).src, IP(got[20:]).dst) == (HOST, self.card.address)
        transaction, kind = struct.unpack_from(">QH", got, GRH + 8)
        return kind, transaction, got[GRH + 24:]


def start_listener(machine):
    server = machine.start("rping", "-s", "-a", HOST, "-p", "7000", options=["--log", "calls"])
    server.wait_for_output("rdma_cm LISTEN: ok")
    return server


@pytest.mark.parametrize("company", ["nobody", "a verbs program", "another listener"])
def test_a_request_for_a_port_without_a_listener_is_rejected(machine, card, company):
    if company == "a verbs program":
        Program(machine, "rc")
    elif company == "another listener":
        start_listener(machine)
    manager = Manager(card)
    manager.request(7001)
    kind, transaction, body = manager.receive()
    assert (kind, transaction, *struct.unpack_from(">4xI2xH", body)) == (REJ, 99, manager.ID, 8)
    manager.send(SIDR_REQ, struct.pack(">IH2xQ", 5, 0xffff, 0x1110000 | 7001) + manager.addresses())
    kind, transaction, body = manager.receive()
    assert (kind, transaction, *struct.unpack_from(">IB", body)) == (SIDR_REP, 99, 5, 1)


def accept(machine, manager):
    """Returns a server that the guest is connected to, and its id."""
    server = start_listener(machine)
    manager.request(7000)
    kind, _, body = manager.receive()
    assert kind == REP
    manager.send(RTU, struct.pack(">I4s", manager.ID, body[:4]))
    return server, body[:4]


def test_the_guest_is_disconnected_from_a_killed_program(machine, card):
    manager = Manager(card)
    server, its_id = accept(machine, manager)
    server.send_signal(signal.SIGKILL)
    kind, _, body = manager.receive()
    assert (kind, body[:12]) == (DREQ, its_id + struct.pack(">II", manager.ID, manager.QPN << 8))
    manager.send(DREQ, struct.pack(">I4s", manager.ID, its_id))
    kind, transaction, body = manager.receive()
    assert (kind, transaction, body[:8]) == (DREP, 99, its_id + struct.pack(">I", manager.ID))


def test_a_connection_that_has_ended_gets_no_second_dreq(machine, card):
    manager = Manager(card)
    server, its_id = accept(machine, manager)
    manager.send(REJ, struct.pack(">I4sBxH", manager.ID, its_id, 1 << 6, 28))
    server.wait_for_output("REJECTED")
    server.send_signal(signal.SIGKILL)
    server.wait(check=False)
    assert_idle(card.process)
    manager.request(7000)
    assert manager.receive()[0] == REJ


def test_a_program_cannot_send_frames_through_qp_2(machine, card):
    program, qp = Program(machine, "ud"), card.raw_qp()
    card.steer(pattern(0, 6), qp)
    qp.post_receive()
    program.do(f"connect {gid_of(card.address)} 2 0 0", "fill 0", "send 100", "wait")
    wait_until(lambda: machine.counters("card")["no_receiver"], "the datagram to be dropped", 20)
    assert not qp.cq.peek()
