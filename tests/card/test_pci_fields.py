"""What other drivers than Linux's ask of the card: each field is honoured, or refused by name."""
import struct

import pytest
from scapy.layers.l2 import Ether

from pci_driver import (
    A0_STEERING, BAR0, CONFIG, EQ, GID, ICM_MPTS, ICM_MTTS, KEY, MAC, MEMORY, MLX, NOP, PAGE, PD,
    PROFILE, READ, RESET, SEND, SIGNALED, SOLICITED, UD, WRITE, Cq, Eq, Qp, datagram, inline,
    layout, mtt_of, pointer, remote)

REGION, PHYSICAL = 0x7d00, 0x200
OTHER_MAC, GROUP_MAC = MAC[:5] + b"\7", bytes.fromhex("01005e000001")


def region(index, *fields, flags=REGION, pd=PD):
    return layout((0, "IIII", flags, 0, index, pd), (56, "I", 12), *fields)


@pytest.mark.parametrize("card_options, device, speed, has_news", [
    ([], 0x1003, 3, True), (["--model", "connectx"], 0x673c, 2, False)])
def test_a_model_claims_only_what_it_takes(bench, device, speed, has_news):
    driver = bench.attach().start(roce_version=1, profile=A0_STEERING)
    assert driver.read(CONFIG, 0) == struct.pack("<HH", 0x15b3, device)
    assert driver.read(CONFIG, 0x72, 1)[0] == 0x80 | speed
    driver.command("QUERY_DEV_CAP")
    flags, extensions = struct.unpack(">Q76xI", driver.get(driver.outbox + 0x40, 88))
    assert (flags >> 41 & 3, extensions >> 19 & 1) == (3 * has_news, has_news)
    assert (driver.attempt("SET_PORT", 0xd01, 1, layout()) == 0) == has_news
    driver.command("CLOSE_HCA")
    assert (driver.attempt("INIT_HCA", given=layout(*PROFILE)) == 0) == has_news


def test_only_the_lowest_bit_of_the_reset_register_counts(driver):
    driver.write(BAR0, RESET, b"\1\0\0\0")
    driver.command("QUERY_DEV_CAP")
    driver.write(BAR0, RESET, b"\1\0\0\1")
    driver.toggle = 0
    assert driver.attempt("QUERY_DEV_CAP") == 0x04


def test_there_is_room_for_the_eqs_that_old_drivers_take_for_granted(bench):
    driver = bench.attach().start(profile=[(0x87, "B", 9)])
    last = Eq(driver, 511, 2)
    driver.command("MAP_EQ", last.number, given=1 << 0x0a)
    driver.command("NOP", event=True)
    assert last.event()[0] == 0x0a
    last.acknowledge()
    bench.says("EQ 0x1ff consumed to 1, arm")


def test_write_mtt(bench, driver):
    qp, _ = driver.connected_pair()
    pages, mtt = [driver.allocate() for _ in range(2)], mtt_of(MEMORY)
    driver.command("WRITE_MTT", 2, given=struct.pack(">Q8xQQ", mtt, pages[1] | 1, pages[0] | 1))
    driver.command("SW2HW_MPT", 0x101, given=region(0x101, (16, "QQ", PAGE - 4, 8), (44, "Q", mtt)))
    qp.post(WRITE, remote(PAGE - 4, 0x10100) + inline(b"abcdefgh"))
    assert qp.cq.syndrome() == 0
    assert driver.get(pages[1] + PAGE - 4, 4) + driver.get(pages[0], 4) == b"abcdefgh"

    last = 128 * PAGE - ICM_MTTS - 8  # its successor has no page, so neither is written
    assert driver.attempt("WRITE_MTT", 2, given=struct.pack(">Q8xQQ", last, 1, 1)) == 0x0c
    assert driver.get(driver.icm + ICM_MTTS + last, 8) == bytes(8)
    assert [driver.attempt("WRITE_MTT", count, given=layout()) for count in (0, 511)] == [3, 3]


def test_a_pd_has_24_bits_and_a_length_65(bench, driver):
    driver.command("SW2HW_MPT", 0x101, given=region(0x101, (40, "I", 1 << 22),
                                                    flags=REGION | PHYSICAL, pd=0x123456))
    driver.command("QUERY_MPT", 0x101)
    assert struct.unpack(">Q8xI", driver.get(driver.outbox + 24, 20)) == (0, 1 << 22)
    for pd, syndrome in (0x123456, 0), (0x003456, 0x13):
        qp, _ = driver.connected_pair(fields=[(4, "I", pd)])
        qp.post(WRITE, remote(MEMORY - 4, 0x10100) + inline(pd.to_bytes(4, "big")))
        assert qp.cq.syndrome() == syndrome
    assert driver.get(MEMORY - 4, 4).hex() == "00123456"


def test_a_region_may_say_where_its_first_byte_is(driver):
    qp, page = driver.connected_pair()[0], driver.allocate()
    driver.command("SW2HW_MPT", 0x101, given=region(
        0x101, (16, "QQ", 0, 8), (40, "IQ", 1 << 23, mtt_of(page)), (60, "I", 100)))
    qp.post(WRITE, remote(2, 0x10100) + inline(b"here"))
    assert qp.cq.syndrome() == 0 and driver.get(page + 102, 4) == b"here"


def test_an_empty_region_is_mapped_by_editing_its_entry(driver):
    """As OFED's FMRs are. A mapping may last until SYNC_TPT."""
    (qp, peer), entry = driver.connected_pair(), driver.icm + ICM_MPTS + 0x101 * 64
    pages = [driver.put(driver.allocate(), b"page %d" % number) for number in range(3)]
    driver.command("SW2HW_MPT", 0x101, given=region(0x101))

    def map_page(number):
        index = 0x101 + 0x400 * (number + 1)
        driver.put(entry, region(index, (16, "QQ", 0, 6), (44, "Q", mtt_of(pages[number])))[:64])
        return index << 8

    buffer = peer.post_receive()
    qp.post(SEND, pointer(0, 6, map_page(0)))
    assert qp.cq.syndrome() == 0 and driver.get(buffer, 6) == b"page 0"
    driver.put(peer.address + 1024 + 16, pointer(0, 6, map_page(1)))
    driver.put(peer.record, struct.pack(">I", 2))
    qp.post(SEND, inline(b"sent"))
    assert qp.cq.syndrome() == 0 and driver.get(pages[1], 6) == b"sent 1"
    qp.post(READ, remote(0, key := map_page(2)) + pointer(buffer, 6))
    assert qp.cq.syndrome() == 0 and driver.get(buffer, 6) == b"page 2"
    driver.put(entry, b"\xf0")
    driver.command("SYNC_TPT")
    qp.post(READ, remote(0, key) + pointer(buffer, 6))
    assert qp.cq.syndrome() == 0x13


def test_queues_start_at_their_page_offsets(driver):
    """Each runs on into its second page."""
    eq = Eq(driver, EQ + 1, 3, offset=PAGE - 32)
    cq = Cq(driver, offset=PAGE - 96, fields=[(23, "B", eq.number)])
    sender, receiver = Qp(driver, offset=PAGE - 128, cq=cq), Qp(driver, offset=PAGE - 1088)
    sender.connect(receiver.number)
    receiver.connect(sender.number)
    for turn in range(6):
        buffer = receiver.post_receive()
        cq.arm(turn % 4)
        sender.post(SEND, inline(bytes([turn + 1])))
        assert eq.event() == (0, cq.number) and cq.syndrome() == receiver.cq.syndrome() == 0
        assert driver.get(buffer, 1)[0] == turn + 1
    assert driver.get(cq.address - 32, 32) == driver.get(eq.address - 32, 32) == bytes(32)


def test_an_srq_starts_at_its_page_offset_and_with_its_limit(driver):
    queue, record, buffer = (driver.allocate() for _ in range(3))
    driver.put(queue + 192 + 16, pointer(buffer, 8))
    driver.command("SW2HW_SRQ", 9, given=layout(
        (0, "BxxxBxxxB", 2, 1, 3), (20, "IIH", mtt_of(queue), PD, 1), (40, "Q", record)))
    driver.put(record, struct.pack(">I", 1))
    sender, receiver = driver.connected_pair(fields=[(172, "I", 1 << 24 | 9)])
    sender.post(SEND, inline(b"shared"))
    assert receiver.cq.syndrome() == 0 and driver.get(buffer, 6) == b"shared"
    assert driver.eq.event() == (0x14, 9)


def test_a_cq_may_start_armed_and_an_eq_may_ignore_its_overrun(driver):
    qp = Qp(driver, cq=Cq(driver, fields=[(2, "B", 9)])).connect(0x77)
    qp.post(NOP)
    assert driver.eq.event() == (0, qp.cq.number)
    small = Eq(driver, EQ + 1, 1, fields=[(1, "B", 2)])
    driver.command("MAP_EQ", small.number, given=1 << 0x0a)
    for _ in range(5):
        driver.command("NOP", event=True)
        assert small.event()[0] == 0x0a


def test_no_result_goes_where_nobody_asked_for_one(driver):
    cq, qp, outbox = Cq(driver), Qp(driver), driver.outbox
    driver.put(0, b"\x55" * PAGE)
    driver.outbox = 0
    for name, number in ("HW2SW_MPT", KEY >> 8), ("HW2SW_CQ", cq.number), ("TO_RST", qp.number):
        driver.command(name, number)
    assert driver.get(0, PAGE) == b"\x55" * PAGE

    driver.outbox = driver.put(outbox, b"\x55" * PAGE)
    driver.command("READ_MCG", 3)
    assert driver.get(outbox, PAGE) == bytes(128) + b"\x55" * (PAGE - 128)
    driver.command("WRITE_MCG", 3, given=MEMORY - 128)


def test_a0_steering(bench):
    driver = bench.attach().start(profile=A0_STEERING)
    cq = Cq(driver)
    first, second, others, groups = qps = [Qp(driver, MLX, cq=cq).connect() for _ in range(4)]
    driver.command("SET_PORT", 0x201, 1, layout((0, "H6sH6s", 0x8000, MAC, 0x8000, OTHER_MAC)))
    for qp in qps * 4:
        qp.post_receive()

    def receivers(*macs):
        """The last frame is for `first`, and marks the end."""
        for mac in *macs, MAC:
            bench.cable.send(mac + bytes(54))
        return list(iter(lambda: int.from_bytes(cq.take()[1:4], "big"), first.number))

    rule = [(0, "IxB", first.number, 7), (11, "B", 128)]
    stranger = MAC[:5] + b"\x09"
    driver.command("SET_PORT", 0x101, 1, layout(*rule))
    assert receivers(stranger, GROUP_MAC, OTHER_MAC) == [second.number]
    driver.command("SET_PORT", 0x101, 1,
                   layout(*rule, (20, "II", 1 << 31 | others.number, 2 << 30 | groups.number)))
    assert receivers(stranger, GROUP_MAC) == [others.number, groups.number]
    assert driver.attempt("SET_PORT", 0x101, 1, layout(*rule, (6, "B", 1))) == 0x03
    bench.says("steering by VLAN is not modelled")


def test_a_frame_can_be_forced_to_loop_back(bench, driver):
    qp = Qp(driver, MLX).connect()
    driver.steer(OTHER_MAC, qp)
    frame, buffer = bytes(Ether(dst=OTHER_MAC.hex(":"), src=MAC.hex(":"))), qp.post_receive()
    qp.post(SEND, inline(frame), SOLICITED | 1)
    assert qp.cq.syndrome() == 0 and driver.get(buffer, len(frame)) == frame


def test_a_context_limits_its_messages(bench, driver):
    qp, _ = driver.connected_pair(fields=[(8, "B", 3 << 5 | 12)])
    ud = Qp(driver, UD, fields=[(8, "B", 1 << 5 | 12)]).connect()
    for extra in 0, 1:
        qp.post(READ, remote(0) + pointer(driver.allocate(2 * PAGE), PAGE + extra))
        ud.post(SEND, datagram(GID, MAC, 0x77, 0) + pointer(0, 256 + extra))
        assert qp.cq.syndrome() == ud.cq.syndrome() == extra
    bench.says("longer than the MTU or msg_max of its QP's context")


def test_a_wqe_may_ask_to_be_flushed_in_silence(driver):
    qp, _ = driver.connected_pair()
    driver.command("TO_ERR", qp.number)
    qp.post(NOP | 1 << 29)
    qp.post(NOP)
    assert struct.unpack_from(">HxB", qp.cq.take(), 24) == (1, 5)


@pytest.mark.parametrize("wqe, why", [
    (dict(opcode=SEND | 1 << 28), "inner headers of a tunnel"),
    (dict(opcode=SEND, flags=SIGNALED | 1), "forced loopback on this service type"),
    (dict(opcode=SEND, flags=SIGNALED | 0x10), "checksum offload on this service type")])
def test_wqe_flags_are_refused_by_name(bench, driver, wqe, why):
    qp, _ = driver.connected_pair()
    qp.post(**wqe)
    assert qp.cq.syndrome() == 2
    bench.says(f"{why} is not modelled")


def test_fields_are_refused_by_name(bench, driver):
    cq, qp = Cq(driver), Qp(driver)

    def refuses(command, number, mailbox, why, variant=0):
        before = len(bench.card.stderr)
        assert driver.attempt(command, number, variant, mailbox) == 0x03, why
        assert why in bench.card.stderr[before:]

    for field, why in [
            ((24, "B", 0x80), "forced loopback"), ((24, "B", 0x20), "a service VLAN"),
            ((25, "B", 0x40), "blocking frames"), ((26, "B", 0x40), "the P_Key check"),
            ((58, "B", 0x20), "forcing the source MAC"), ((172, "B", 0x70), "tunnel offload"),
            ((188, "H", 1), "a rate limit"), ((192, "B", 0x20), "receiving the FCS"),
            ((192, "B", 2), "receiving into the CQE"), ((182, "H", 1), "a WQE counter"),
            ((12, "I", 256), "its UAR is past those of INIT_HCA"), ((212, "B", 0x80), "Fibre")]:
        refuses("RST2INIT", 0x100, qp.mailbox(field), why)
    refuses("RST2INIT", 0x100, qp.mailbox((10, "B", 4 << 3 | 3), (147, "B", 64)),
            "not a multiple of its stride")
    refuses("INIT2RTR", qp.number, b"\0\0\0\1" + qp.mailbox()[4:], "an alternate path")
    refuses("INIT2RTR", qp.number, qp.mailbox((145, "B", 5 << 5)), "over that of INIT_HCA")
    for field, why in [((1, "B", 4), "a collapsed"), ((43, "B", 1), "a consumer counter"),
                       ((47, "B", 1), "a producer counter")]:
        refuses("SW2HW_CQ", 0x100, layout((0, "64s", cq.context), field), why)
        refuses("SW2HW_EQ", 9, layout((2, "B", 9), field), why)
    refuses("SW2HW_SRQ", 9, layout((35, "B", 1)), "a WQE counter")
    for field, why in [
            ((1, "B", 1), "(ATS)"), ((12, "B", 0x20), "(DIF)"), ((41, "B", 0x20), "block mode"),
            ((43, "B", 1), "repeating"), ((2, "B", 1), "without local read"),
            ((2, "B", 0), "has not enabled windows"), ((7, "B", 0x80), "bound to a QP"),
            ((12, "B", 8), "local and remote invalidation"),
            ((24, "Q8xI", 1, 1 << 22), "bit 64 of its length")]:
        refuses("SW2HW_MPT", 0x101, region(0x101, field), why)
    refuses("WRITE_MCG", 1, layout((4, "B", 0xc0)), "a protocol other than")
    refuses("SET_PORT", 1, layout((2, "B", 2)), "ignoring the FCS", variant=1)
    refuses("SET_PORT", 0x101, layout(), "has chosen B0 steering", variant=1)
    driver.command("CLOSE_HCA")
    for field, why in [
            ((0, "B", 1), "its version"), ((0x17, "B", 2), "big-endian"),
            ((0x17, "B", 8), "IPoIB"), ((0x17, "B", 0x40), "device-managed steering"),
            ((0x58, "B", 0x40), "more than 32 bytes"), ((0xd8, "B", 1), "another hash function"),
            ((0x12b, "B", 1), "a UAR of more")]:
        refuses("INIT_HCA", 0, layout(*PROFILE, field), why)
