"""`softhca pci` under a small driver, which also makes the mistakes that Linux's does not."""
import errno
import json
import os
import random
import struct

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Dot1Q, Ether

from pci_driver import (
    BAR0, BAR2, CHECKSUMS, CLEAR_INTERRUPT, CONFIG, EQ, FAST_REGISTER, GID, HCR, ICM_CQS, ICM_MTTS,
    INTX, INVALIDATE, KEY, LARGE_SEND, MAC, MEMORY, MLX, MSIX, NOP, OWNER, PAGE, PD, RC, READ,
    RESET, SEND, SIGNALED, SOLICITED, UC, UD, WRITE, Cq, Eq, Qp, inline, layout, mtt_of, pointer,
    remote)
from processes import wait_until

OURS, THEIRS = "02:00:00:00:00:01", "02:00:00:00:00:02"
RAW = SIGNALED | SOLICITED


@pytest.mark.parametrize("arguments, status, message", [
    ([], 2, "needs --socket"), (["--socket"], 2, "needs a value"),
    (["--socket", "s", "--fast"], 2, "unknown option '--fast'"),
    (["--socket", "s", "--log", "all"], 2, "expected quiet"),
    (["--socket", "s", "--mac", "01:00:00:00:00:01"], 2, "expected a unicast address"),
    (["--socket", "s", "--model", "connectx-4"], 2, "expected connectx-3, connectx-5 or connectx"),
    (["--socket", "s", "--node", "a"], 2, "--node needs --fabric"),
    (["--socket", "s", "--cable", "c", "--tap", "t"], 2, "not both"),
    (["--socket", "s", "--tap", "no-such-tap"], 1, "No such device"),
    (["--socket", "missing/s"], 1, "No such file"), (["--socket", "s" * 200], 1, "too long"),
    (["--socket", "."], 1, "cannot listen")])
def test_bad_options(fabric, arguments, status, message):
    result = fabric.softhca("pci", *arguments, check=False)
    assert result.returncode == status and message in result.stderr


def test_a_socket_in_use_is_left_alone(fabric, bench, driver):
    assert "in use" in fabric.softhca("pci", "--socket", bench.path, check=False).stderr
    driver.command("NOP")


def test_ownership_survives_the_drivers_reset_but_not_the_machines(bench, driver):
    assert [any(driver.read(BAR0, OWNER)) for _ in range(2)] == [False, True]
    driver.write(BAR0, RESET, b"\0\0\0\1")
    driver.toggle = 0
    assert driver.attempt("QUERY_DEV_CAP") == 0x04 and any(driver.read(BAR0, OWNER))
    driver.request(13)
    assert not any(driver.read(BAR0, OWNER))


def test_a_new_machine_finds_a_new_card(bench, driver):
    driver.connected_pair()
    driver.close()
    bench.attach().start().connected_pair()


def test_unshared_memory_is_explained(bench):
    assert bench.attach(share=False).attempt("QUERY_FW") == 0x03
    bench.says("memory is not shared")


@pytest.mark.parametrize("kind", [INTX, MSIX])
def test_an_interrupt_must_be_an_eventfd(bench, kind):
    """Writing to a pipe could block the card, or kill it."""
    driver = bench.attach().start(msix=kind == MSIX)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb"), pytest.raises(OSError) as refusal:
        driver.request(8, struct.pack("<5I", 20, 0x24, kind, 0, 1), [writer])
    assert refusal.value.errno == errno.EINVAL
    driver.command("NOP", event=True)
    wait_until(lambda: driver.interrupts(kind), "the interrupt that was connected before")


def test_commands_out_of_order(bench):
    driver = bench.attach()
    assert driver.attempt("INIT_HCA") == 0x04
    bench.says("INIT_HCA fails with status 0x04 (bad system state): RUN_FW must come first")
    assert driver.attempt("RUN_FW") == 0x04
    bench.says("MAP_FA has given 0 of the 64 pages")
    driver.start()
    assert driver.attempt("INIT_HCA") == 0x04
    bench.says("too late after INIT_HCA")


def test_a_command_is_complete_at_once(driver):
    driver.post(0x65)
    assert not driver.is_busy() and driver.status == 0x02


def test_a_driver_that_overlooks_an_entry_is_told_where_it_is(bench, driver):
    driver.command("NOP", event=True)
    driver.eq.acknowledge()
    assert "again and again" not in bench.card.stderr
    driver.eq.acknowledge()
    bench.says("software owns its entry 0: that is in place 0, where the ownership bit 0 means new")


def test_bad_commands(bench, driver):
    cq, qp = Cq(driver), Qp(driver)
    driver.command("UNMAP_ICM", 1, given=ICM_CQS + PAGE * 2)
    for status, why, *command in [
            (0x02, "does not have it", 0x65),
            (0x03, "input mailbox at 0x1000000 is not", "SW2HW_CQ", 0x50, 0, MEMORY),
            (0x09, "CQ 0x40 is already in use", "SW2HW_CQ", cq.number, 0, cq.context),
            (0x0a, "CQ 0x200 is past the 512", "SW2HW_CQ", 0x200, 0, cq.context),
            (0x05, "CQ 0x1 is among the 4 reserved", "SW2HW_CQ", 1, 0, cq.context),
            (0x0c, "ICM address 0x32000 is not mapped", "SW2HW_CQ", 0x80, 0, cq.context),
            (0x09, "has no CQ 0x50", "HW2SW_CQ", 0x50),
            (0x10, f"QP {qp.number:#x} is in INIT", "RTR2RTS", qp.number, 0, qp.mailbox()),
            (0x03, "GID index names an empty", "INIT2RTR", qp.number, 0, qp.mailbox((33, "B", 9))),
            (0x03, "not port 2", "INIT_PORT", 2)]:
        assert driver.attempt(*command) == status, why
        bench.says(why)
    assert qp.state() == 1
    driver.write(CONFIG, 4, b"\x02\x00")
    assert driver.attempt("QUERY_FW") == 0x01
    bench.says("bus mastering is off")


def test_an_eq_flips_its_bit_and_interrupts_once_for_each_arming(driver):
    for _ in range(3 * driver.eq.size):
        assert not driver.eq.peek()
        driver.command("NOP", event=True)
        driver.attempt(0x65, event=True)
        assert driver.interrupts(MSIX) == 1
        assert struct.unpack_from(">xB4xH7xB", driver.eq.take()) == (0x0a, 0x1234, 0)
        driver.eq.acknowledge()  # with an entry left, so it fires again
        assert driver.interrupts(MSIX) == 1
        assert driver.eq.take()[15] == 0x02
        driver.eq.acknowledge()
    assert driver.interrupts(MSIX) == 0


def test_intx_is_a_level(bench):
    driver = bench.attach().start(msix=False)
    driver.command("NOP", event=True)
    for _ in range(2):
        wait_until(lambda: driver.interrupts(INTX), "the line")
        assert driver.read(CONFIG, 6, 1)[0] & 8
        driver.unmask_line()
    driver.write(BAR0, CLEAR_INTERRUPT, struct.pack(">I", 1 << 16))
    assert not driver.read(CONFIG, 6, 1)[0] & 8 and not driver.interrupts(MSIX)


def test_an_eventfd_unmasks_intx(bench):
    """As KVM's resampling does."""
    driver = bench.attach().start(msix=False)
    driver.files.append(unmask := os.eventfd(0, os.EFD_NONBLOCK))
    driver.request(8, struct.pack("<5I", 20, 0x14, INTX, 0, 1), [unmask])
    driver.command("NOP", event=True)
    for _ in range(3):
        wait_until(lambda: driver.interrupts(INTX), "the line")
        os.eventfd_write(unmask, 1)


@pytest.mark.thorough
def test_the_limit_on_dma_maps_is_the_one_announced(bench):
    driver = bench.attach()
    limit = json.loads(driver.request(1, bytes(4))[4:-1])["capabilities"]["max_dma_maps"]
    assert limit <= 65535, "QEMU would refuse the card"

    def map_page(index):
        driver.request(2, struct.pack("<IIQQQ", 32, 3, 0, MEMORY + 4096 * index, 4096),
                       driver.files[:1])

    for index in range(1, limit):  # the guest's memory is the first
        map_page(index)
    with pytest.raises(OSError, match="No space"):
        map_page(limit)


def test_an_eq_that_is_never_consumed(bench, driver):
    small = Eq(driver, EQ + 1, 1)
    driver.command("MAP_EQ", small.number, given=1 << 0x0a)
    for _ in range(3):
        driver.command("NOP", event=True)
    assert driver.eq.event() == (0x0f, small.number)
    bench.says("EQ 0x5 overflows and stops: no doorbell has consumed any of its last 2 entries")


def test_wqes_wrap_around_with_inline_data_split_at_64_bytes(bench, driver):
    sender, receiver = driver.connected_pair(log_cq_size=2)
    for turn in range(40):
        data, first = random.Random(turn).randbytes(140), sender.sent
        buffer = receiver.post_receive()
        sender.stamp()
        sender.post(SEND, inline(data[:44]) + inline(data[44:104]) + inline(data[104:]))
        assert struct.unpack_from(">IH", receiver.cq.take(), 20) == (140, turn)
        assert struct.unpack_from(">H", sender.cq.take(), 24) == (first,)
        assert driver.get(buffer, 140) == data
    bench.says(f"doorbell: send on QP {sender.number:#x}, from WQE 117 on")


@pytest.mark.parametrize("wqe, syndrome, why", [
    (dict(opcode=SEND, segments=inline(bytes(45))), 2, "crosses a 64-byte boundary"),
    (dict(opcode=SEND, segments=pointer(0, 1) * 3, size=5), 2, "still holds the stamp"),
    (dict(opcode=SEND, size=0), 2, "a size of 0"),
    (dict(opcode=0x1f), 2, "does not have its opcode"),
    (dict(opcode=WRITE), 2, "too small for the segments"),
    (dict(opcode=READ, segments=remote(0) + inline(b"x")), 2, "only a SEND or a WRITE"),
    (dict(opcode=SEND, segments=pointer(0, 8, KEY + 1)), 4, "key 0x10001"),
    (dict(opcode=SEND, segments=pointer(MEMORY - 4, 8)), 4, "0x1000000 is not in the guest's"),
    (dict(opcode=READ, segments=remote(MEMORY) + pointer(0, 8)), 0x13, "the peer refuses it")])
def test_a_bad_wqe_fails_and_the_rest_is_flushed(bench, driver, wqe, syndrome, why):
    qp, _ = driver.connected_pair()
    qp.post(**wqe)
    assert qp.cq.syndrome() == syndrome and qp.state() == 6
    bench.says(why)
    qp.post_receive()  # which rings no doorbell
    assert qp.cq.syndrome() == 5


def test_a_wqe_waits_for_the_right_doorbell(bench, driver):
    qp, _ = driver.connected_pair()
    qp.post(NOP, ring=False)
    driver.doorbell(0x14, qp.number << 8, uar=129)
    bench.says("it is in UAR 129, not 128")
    assert not qp.cq.peek()
    qp.ring()
    assert qp.cq.syndrome() == 0


def test_arming(driver):
    qp, _ = driver.connected_pair()
    qp.post(NOP)
    qp.cq.arm(1, solicited=True)
    assert not driver.eq.peek()
    qp.cq.arm(1)  # an entry is waiting
    assert driver.eq.event() == (0, qp.cq.number)
    qp.cq.arm(1)  # this sequence number has had its event
    qp.post(NOP)
    assert [qp.cq.syndrome(), qp.cq.syndrome()] == [0, 0]
    qp.cq.arm(2)
    assert not driver.eq.peek()
    qp.post(NOP)
    assert driver.eq.event() == (0, qp.cq.number)


def test_a_cq_that_is_never_consumed(bench, driver):
    qp, _ = driver.connected_pair(log_cq_size=1)
    for _ in range(3):
        qp.post(NOP)
    assert [driver.eq.event(), driver.eq.event()] == [(0x04, qp.cq.number), (0x05, qp.number)]
    bench.says(f"CQ {qp.cq.number:#x} overflows and stops")


def test_event_19_tells_of_the_last_wqe(bench, driver):
    driver.command("SW2HW_SRQ", 9, given=layout(
        (0, "BxxxB", 2, 1), (20, "II", mtt_of(driver.allocate()), PD), (40, "Q", PAGE)))
    qp = Qp(driver, fields=[(172, "I", 1 << 24 | 9)])
    driver.command("TO_ERR", qp.number)
    assert driver.eq.event() == (19, qp.number)
    bench.says("event 0x13: last WQE reached")


def test_fast_registration_and_invalidation(bench, driver):
    qp, _ = driver.connected_pair()
    pages = [driver.allocate() for _ in range(2)]
    key, mtt = 0x101 << 8 | 0x77, mtt_of(MEMORY)
    page_list = driver.put(driver.allocate(), struct.pack(">QQ", pages[1] | 1, pages[0] | 1))
    driver.command("SW2HW_MPT", 0x101, given=layout(
        (0, "IIII", 0x30000100, 0, 0x101, 0x1b << 24 | PD), (44, "QI", mtt, 2)))
    qp.post(FAST_REGISTER, struct.pack(">IIQQQII8x", 0xf << 27, key, page_list, 0x5ffc, 8, 0, 12))
    qp.post(WRITE, remote(0x5ffc, key) + inline(b"abcdefgh"))
    qp.post(INVALIDATE, struct.pack(">8xI20x", key))
    qp.post(WRITE, remote(0x5ffc, key) + inline(b"too late"))
    assert [qp.cq.syndrome() for _ in range(4)] == [0, 0, 0, 0x13]
    assert driver.get(pages[1] + PAGE - 4, 4) + driver.get(pages[0], 4) == b"abcdefgh"


def test_a_page_that_the_iommu_maps_and_takes_away(bench, driver):
    qp, _ = driver.connected_pair()
    source, target, address = driver.put(driver.allocate(), b"mapped"), driver.allocate(), 1 << 40
    driver.request(2, struct.pack("<IIQQQ", 32, 1, source, address, PAGE), driver.files[:1])
    qp.post(WRITE, remote(target) + pointer(address, 6))
    assert qp.cq.syndrome() == 0 and driver.get(target, 6) == b"mapped"
    driver.request(3, struct.pack("<IIQQ", 24, 0, address, PAGE))
    qp.post(WRITE, remote(target) + pointer(address, 6))
    assert qp.cq.syndrome() == 4
    bench.says(f"send WQE 1 of QP {qp.number:#x} fails with syndrome 0x04 (local protection "
               "error): bus address 0x10000000000 is not in the guest's memory, or not mapped")


def test_a_queue_whose_mtt_is_unmapped(bench, driver):
    qp, _ = driver.connected_pair()
    driver.put(driver.icm + ICM_MTTS + mtt_of(qp.address), bytes(8))
    qp.post(NOP)
    assert driver.eq.event() == (0x05, qp.number)
    bench.says("holds 0, which lacks the present bit")


@pytest.mark.parametrize("version", [1, 2])
def test_roce_frames(bench, version):
    driver = bench.attach().start(roce_version=version)
    qp = Qp(driver).connect(0x77, GID[:15] + b"\2", MAC[:5] + b"\2")
    qp.post(SEND, inline(b"hello"))
    frame = bench.cable.receive()
    assert frame[:14].hex() == "020000000002020000000001" + ("8915" if version == 1 else "0800")
    assert frame[-24:-4].hex() == "0470ffff0000007780000000" + b"hello\0\0\0".hex()
    if version == 2:
        again = Ether(frame)
        del again[BTH].icrc, again[IP].chksum
        assert bytes(again) == frame
    else:
        assert frame[14:-24].hex() == "6000000000181b40" + GID.hex() + GID[:15].hex() + "02"


def send_frame(qp, packet, **options):
    data = bytes(packet)
    qp.post(SEND, pointer(qp.driver.put(qp.driver.allocate(), data), len(data)), **options)


def test_checksums_and_vlan_tags_are_filled_in(bench, driver):
    qp, ether = Qp(driver, MLX).connect(), Ether(src=OURS, dst=THEIRS)
    for ip in IP(src="192.0.2.1", dst="192.0.2.2"), IPv6(src="fd00::1", dst="fd00::2"):
        for transport in TCP, UDP:
            spoiled = ether / ip / transport(chksum=1) / (b"odd" * 11)
            if IP in spoiled:
                spoiled[IP].chksum = 1
            send_frame(qp, spoiled, flags=RAW | CHECKSUMS, vlan=0x6064)
            assert bench.cable.receive() == bytes(
                ether / Dot1Q(vlan=100, prio=3) / ip / transport() / (b"odd" * 11))


def test_a_large_send_is_cut_into_segments(bench, driver):
    def headers(index, flags):
        return (Ether(src=OURS, dst=THEIRS) / IP(src="192.0.2.1", dst="192.0.2.2", id=index) /
                TCP(seq=1000 * index, flags=flags))

    qp, data = Qp(driver, MLX).connect(), random.Random(1).randbytes(2500)
    prefix = struct.pack(">HH54s6x", 1000, 54, bytes(headers(0, "FPAC")))
    qp.post(LARGE_SEND, prefix + pointer(driver.put(driver.allocate(), data), len(data)),
            flags=RAW | CHECKSUMS)
    for index, flags in enumerate(["AC", "A", "FPA"]):
        assert bench.cable.receive() == bytes(headers(index, flags) / data[1000 * index:][:1000])


def test_filters_and_receive_offloads(bench, driver):
    qp = Qp(driver, MLX).connect()
    wanted, unwanted = "01:00:5e:00:00:01", "01:00:5e:00:00:02"
    for mac in OURS, wanted, unwanted:
        driver.steer(bytes.fromhex(mac.replace(":", "")), qp)
    driver.command("SET_MCAST_FLTR", 1, given=0x01005e000001)
    driver.command("SET_MCAST_FLTR", 1, 2)
    driver.command("SET_VLAN_FLTR", 1, given=layout((508, "I", 1 << 5)))
    buffers = [qp.post_receive() for _ in range(3)]
    ip = IP(src="192.0.2.2", dst="192.0.2.1")
    for mac, rest in [(THEIRS, ip / UDP()), (unwanted, ip / UDP()), (OURS, Dot1Q(vlan=6) / ip),
                      (wanted, ip / UDP()), (OURS, ip / TCP(chksum=1)),
                      (OURS, Dot1Q(vlan=5) / ip / TCP())]:
        bench.cable.send(bytes(Ether(src=THEIRS, dst=mac) / rest))
    entries = [struct.unpack_from(">B11xH2xH2xI2xH", qp.cq.take()) for _ in buffers]
    assert entries[0] == (0, 0, 0x1840, 42, 0xffff)
    assert entries[1][:4] == (0, 0, 0x1440, 54) and entries[1][4] != 0xffff
    assert entries[2] == (0x20, 5, 0x1440, 54, 0xffff)
    assert driver.get(buffers[2], 54) == bytes(Ether(src=THEIRS, dst=OURS) / ip / TCP())


def test_rss_gives_the_well_known_toeplitz_hashes(bench, driver):
    key = bytes.fromhex("6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b4"
                        "77cb2da38030f20c6a42b73bbeac01fa")
    driver.numbers = iter([0x100, 0x40, 0x101, 0x41, 0x102, 0x42])
    rings = [Qp(driver, MLX).connect() for _ in range(2)]
    driver.steer(MAC, Qp(driver, MLX, fields=[
        (2, "B", 0x20), (60, "IIxxBB40s", 1 << 24 | 0x100, 0x100, 1, 0x3c, key)]).connect())
    ip = IP(src="66.9.149.187", dst="161.142.100.80")
    ipv6 = IPv6(src="3ffe:2501:200:1fff::7", dst="3ffe:2501:200:3::1")
    ports = dict(sport=2794, dport=1766)
    for packet, expected in [(ip / TCP(**ports), 0x51ccc178), (ip / UDP(**ports), 0x323e8fc2),
                             (ipv6 / TCP(**ports), 0x40207d3d), (ipv6, 0x2cc18cd5)]:
        rings[expected % 2].post_receive()
        bench.cable.send(bytes(Ether(src=THEIRS, dst=OURS) / packet))
        assert struct.unpack_from(">I", rings[expected % 2].cq.take(), 4) == (expected,)


def test_the_link_follows_the_cable(bench, driver):
    driver.command("MAP_EQ", EQ, given=1 << 9)
    bench.says("the link is up")
    bench.cable.close()
    while (event := driver.eq.take()[1:4:2]) == b"\x09\x04":
        pass  # it came up only just now
    assert event == b"\x09\x01"
    bench.plug()
    assert driver.eq.take()[1:4:2] == b"\x09\x04"


def test_a_stalled_cable_holds_senders_back_and_loses_nothing(bench, driver):
    qp, data = Qp(driver, UC).connect(0x77, GID[:15] + b"\2", MAC[:5] + b"\2"), 4 << 20
    qp.post(WRITE, remote(0) + pointer(0, data))
    raw = Qp(driver, MLX).connect()
    send_frame(raw, Ether(src=OURS, dst=THEIRS, type=0x88b5), flags=RAW)
    local, _ = driver.connected_pair()
    local.post(WRITE, remote(driver.allocate(1 << 20)) + pointer(0, 1 << 20))
    assert local.cq.syndrome() == 0 and not qp.cq.peek()
    frames = [bench.cable.receive() for _ in range(data // 1024 + 1)]
    psns = [int.from_bytes(frame[51:54], "big") for frame in frames if frame[12] == 0x08]
    assert psns == list(range(data // 1024))
    assert qp.cq.syndrome() == raw.cq.syndrome() == 0


def spoil(generator, data, changes):
    data = bytearray(data)
    for _ in range(generator.randrange(changes + 1) if data else 0):
        data[generator.randrange(len(data))] = generator.choice([0, 1, 0x80, 0xff,
                                                                 generator.randrange(256)])
    return bytes(data)


def misbehave(generator, bench, driver, qps):
    qp, choice = generator.choice(qps), generator.random()
    data = pointer(driver.free + generator.randrange(PAGE), generator.choice([0, 8, 100, 5000]))
    ether = Ether(src=THEIRS, dst=OURS) / IP(src="192.0.2.1", dst="192.0.2.1")
    if choice < 0.5:
        opcode, segments = generator.choice([
            (SEND, data * 2), (SEND, inline(bytes(ether)[:34])),
            (WRITE, remote(driver.free) + data),
            (READ, remote(driver.free) + data), (0x12, remote(driver.free) + bytes(16) + data),
            (SEND, layout((0, "B", 1), (16, "16sI", GID, qp.number), (42, "6s", MAC))[:48] + data),
            (LARGE_SEND, struct.pack(">HH54s6x", 700, 54, bytes(ether / TCP())) + data),
            (generator.randrange(32), generator.randbytes(16 * generator.randrange(63)))])
        qp.post_receive()
        qp.stamp()
        qp.post(opcode, spoil(generator, segments, 1), generator.choice([RAW | CHECKSUMS, 0]))
    elif choice < 0.7:
        packet = ether / UDP(dport=4791) / BTH(opcode=generator.randrange(0x70), dqpn=qp.number)
        bench.cable.send(spoil(generator, bytes(packet / generator.randbytes(32)), 1))
    elif choice < 0.9:
        number = generator.choice([qp.number, qp.cq.number, 1, EQ, 0x101, 2 ** 32 - 1])
        mailbox = generator.choice([qp.mailbox(), qp.cq.context[:64], generator.randbytes(256)])
        opcode = generator.choice([*range(0x09, 0x55), 0xff9, 0xffa])
        driver.attempt(opcode, number, generator.randrange(3), spoil(generator, mailbox, 4),
                       event=generator.random() < 0.5)
    elif choice < 0.95:
        region, offset = generator.choice([(BAR0, HCR), (BAR2, PAGE + 0x800), (BAR2, 128 * PAGE)])
        driver.write(region, offset + generator.randrange(10) * 2, generator.randbytes(4))
    else:
        address = generator.choice([qp.address, qp.record, qp.cq.record,
                                    driver.icm + ICM_MTTS + mtt_of(qp.address)])
        driver.put(address, generator.randbytes(8))


@pytest.mark.parametrize("seed", range(3))
def test_no_driver_can_crash_the_card(bench, seed):
    generator = random.Random(seed)
    for _ in range(12):
        driver = bench.attach().start()
        qps = [qp for service in (RC, RC, RC, UC, UD, MLX)
               for qp in driver.connected_pair(service=service)]
        driver.steer(MAC, qps[-1])
        for _ in range(150):
            misbehave(generator, bench, driver, qps)
        driver.close()
    sender, _ = bench.attach().start().connected_pair()
    sender.post(WRITE, remote(0) + inline(b"alive"))
    assert sender.cq.syndrome() == 0
