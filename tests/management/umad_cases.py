"""Runs under softhca with two devices, whose LIDs are 2 and 3: umad_cases.py CASE."""
import collections
import errno
import fcntl
import os
import select
import stat
import struct
import sys
import time

REGISTER, UNREGISTER, ENABLE_PKEY, REGISTER2 = 0xc01c1b01, 0x40041b02, 0x1b03, 0xc0281b04
SUBNET, ADMINISTRATION, PERFORMANCE, VENDOR, DIRECTED = 0x01, 0x03, 0x04, 0x30, 0x81
GET, SET, SEND, TRAP, TRAP_REPRESS, DELETE, RESPONSE = 0x01, 0x02, 0x03, 0x05, 0x07, 0x15, 0x80
NODE_INFO, PORT_INFO, PKEY_TABLE, PATH, MEMBER = 0x11, 0x15, 0x16, 0x35, 0x38
DATA, ACK, ABORT, ACTIVE, FIRST, LAST = 1, 2, 4, 1, 2, 4
OUI, PATIENCE = 0x123456, 60000
HEADER = struct.Struct("=5I4s4s2s6B16s4sH6x")
PORTS = "/sys/class/infiniband/softhca{}/ports/1/{}"

Message = collections.namedtuple("Message", "agent status length lid sl pkey_index gid mad")


def fails(number, call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except OSError as error:
        assert error.errno == number, error
    else:
        raise AssertionError(f"{call} has succeeded")


def sysfs(device, name):
    with open(PORTS.format(device, name)) as file:
        return file.read().strip()


def gid(device):
    return bytes.fromhex(sysfs(device, "gids/0").replace(":", ""))


def await_counter(device, name, value):
    deadline = time.monotonic() + PATIENCE / 1000
    while int(sysfs(device, f"counters/{name}")) != value:
        assert time.monotonic() < deadline, name
        time.sleep(0.01)


def mad(kind, method, attribute=0, modifier=0, rest=b"", tid=1, version=None, base=1, hops=0):
    version = version or (2 if kind == ADMINISTRATION else 1)
    header = struct.pack(">4BHHQH2xI", base, kind, version, method, 0, hops, tid, attribute,
                         modifier)
    return (header + rest).ljust(256, b"\0")


def vendor(method, data=b"", tid=1, rmpp=(0, 0, 0, 0, 0, 0)):
    """`rmpp` is version, type, flags, status, segment, and length or window."""
    return mad(VENDOR, method, tid=tid, rest=struct.pack(">4BIII", *rmpp, OUI))[:40] + data


def directed(path):
    packet = mad(DIRECTED, GET, NODE_INFO, hops=len(path), rest=bytes(8) + b"\xff" * 4)
    return (packet[:129] + bytes(path)).ljust(256, b"\0")


def query(method, attribute, components, record, key=0):
    mask = sum(1 << component for component in components)
    return mad(ADMINISTRATION, method, attribute, rest=struct.pack(">12xQ4xQ", key, mask) + record)


def answer_to(request):
    return request[:3] + bytes([GET | RESPONSE]) + request[4:]


def status_of(packet):
    return int.from_bytes(packet[4:6], "big") & 0x7fff


class File:
    def __init__(self, device=0, flags=os.O_NONBLOCK):
        self.fd = os.open(f"/dev/infiniband/umad{device}", os.O_RDWR | flags)

    def register(self, kind, methods=(), rmpp=0, flags=0, qpn=None, oui=OUI):
        qpn = int(kind not in (SUBNET, DIRECTED)) if qpn is None else qpn
        request = bytearray(struct.pack(
            "=IIBBHI2QIB3x", 0, qpn, kind, 2 if kind == ADMINISTRATION else 1, 0, flags,
            sum(1 << method for method in methods), 0, oui, rmpp))
        fcntl.ioctl(self.fd, REGISTER2, request)
        return struct.unpack_from("=I", request)[0]

    def send(self, packet, lid, agent=0, timeout=0, retries=0, pkey_index=0, sl=0, to_gid=None):
        qpn = int(packet[1] not in (SUBNET, DIRECTED))
        header = HEADER.pack(agent, 0, timeout, retries, 0, qpn.to_bytes(4, "big"), bytes(4),
                             lid.to_bytes(2, "big"), sl, 0, bool(to_gid), 0, 0, 0,
                             to_gid or bytes(16), bytes(4), pkey_index)
        assert os.write(self.fd, header + packet) == HEADER.size + len(packet)

    def is_readable(self, milliseconds=0):
        return bool(select.select([self.fd], [], [], milliseconds / 1000)[0])

    def receive(self, room=256):
        assert self.is_readable(PATIENCE)
        return self.read(room)

    def read(self, room=256):
        whole = os.read(self.fd, HEADER.size + room)
        part = HEADER.unpack_from(whole)
        return Message(part[0], part[1], part[4], int.from_bytes(part[7], "big"), part[8], part[16],
                       part[14] if part[10] else None, whole[HEADER.size:])

    def ask(self, packet, lid, **arguments):
        self.send(packet, lid, timeout=PATIENCE, **arguments)
        answer = self.receive()
        assert answer.status == 0 and answer.mad[12:16] == packet[12:16], answer
        return answer.mad


def opened(kind, device=0, **terms):
    file = File(device)
    assert file.register(kind, **terms) == 0
    return file


def case_registering():
    file = File()
    assert stat.S_ISCHR(os.fstat(file.fd).st_mode)
    fails(errno.ENOENT, File, 2)
    for terms in ({"kind": SUBNET, "qpn": 1}, {"kind": PERFORMANCE, "qpn": 0}, {"kind": 0x50},
                  {"kind": VENDOR, "qpn": 2}, {"kind": VENDOR, "oui": 0},
                  {"kind": VENDOR, "oui": 1 << 24}, {"kind": PERFORMANCE, "rmpp": 1},
                  {"kind": VENDOR, "rmpp": 2}, {"kind": VENDOR, "flags": 2},
                  {"kind": 0x07, "methods": [SEND]}):
        fails(errno.EINVAL, file.register, **terms)
    assert [file.register(VENDOR) for _ in range(32)] == list(range(32))
    fails(errno.ENOMEM, file.register, VENDOR)
    fcntl.ioctl(file.fd, UNREGISTER, struct.pack("=I", 7))
    fails(errno.EINVAL, fcntl.ioctl, file.fd, UNREGISTER, struct.pack("=I", 7))
    fails(errno.EIO, file.send, vendor(GET), 3, agent=7)
    assert file.register(VENDOR) == 7
    fails(errno.EINVAL, fcntl.ioctl, file.fd, ENABLE_PKEY)
    fails(errno.ENOTTY, fcntl.ioctl, file.fd, 0x1b09)
    fails(errno.EFAULT, fcntl.ioctl, file.fd, REGISTER, 0)


def case_a_method_has_one_agent_at_a_port():
    holder = opened(VENDOR, methods=[GET])
    fails(errno.EINVAL, File().register, VENDOR, [SET, GET])
    for device, methods, oui in (1, [GET], OUI), (0, [SET], OUI), (0, [GET], OUI + 1):
        File(device).register(VENDOR, methods, oui=oui)
    if not os.fork():
        fails(errno.EINVAL, File().register, VENDOR, [GET])
        File().register(VENDOR, [SEND])
        os._exit(0)
    assert os.wait()[1] == 0
    os.close(holder.fd)
    File().register(VENDOR, [GET, SEND])


def case_the_old_header_has_no_pkey_index():
    file = File()
    fcntl.ioctl(file.fd, REGISTER, bytearray(struct.pack("=I16x3B5x", 0, 0, SUBNET, 1)))
    header = struct.pack("=5I8x", 0, 0, PATIENCE, 0, 0) + struct.pack(">H26x", 3)
    os.write(file.fd, header + mad(SUBNET, GET, NODE_INFO))
    assert file.is_readable(PATIENCE)
    answer = os.read(file.fd, 1000)
    assert len(answer) == 56 + 256 and answer[56 + 64 + 20:][:8] == gid(1)[8:]


def case_reading_and_writing():
    file = opened(SUBNET)
    request = mad(SUBNET, GET, NODE_INFO)
    fails(errno.EAGAIN, file.read)
    fails(errno.EINVAL, file.send, request[:35], 3)
    fails(errno.EINVAL, file.send, request + b"x", 3)
    fails(errno.EINVAL, file.send, request, 3, agent=32)
    fails(errno.EINVAL, file.send, request, 3, pkey_index=128)
    file.send(request[:36], 3, timeout=PATIENCE)
    assert file.is_readable(PATIENCE)
    fails(errno.EINVAL, file.read, 255)
    answer = file.read(1000)
    assert (answer.length, answer.lid, len(answer.mad)) == (HEADER.size + 256, 3, 256)
    assert not file.is_readable()
    os.set_blocking(file.fd, True)
    for tid in range(1000):  # more than a ring holds
        file.send(mad(SUBNET, GET, NODE_INFO, tid=tid), 1, timeout=PATIENCE)
    assert [int.from_bytes(file.read().mad[12:16], "big") for _ in range(1000)] == [*range(1000)]


def case_a_request_is_repeated_and_then_comes_back():
    client, server = opened(VENDOR), opened(VENDOR, 1, methods=[GET])
    started = time.monotonic()
    client.send(vendor(GET, tid=77), 3, timeout=30, retries=2)
    tries = [server.receive() for _ in range(3)]
    returned = client.receive()
    assert time.monotonic() - started >= 0.09 and not server.is_readable()
    assert (returned.status, returned.lid) == (errno.ETIMEDOUT, 3)
    assert returned.mad == vendor(GET, tid=77)[:24]

    # An answer that comes too late, or twice, is dropped.
    server.send(answer_to(tries[0].mad), 2)
    client.send(vendor(GET, tid=78), 3, timeout=PATIENCE, sl=5, to_gid=gid(1))
    fails(errno.EINVAL, client.send, vendor(GET, tid=78), 3, timeout=PATIENCE)
    request = server.receive()
    assert (request.lid, request.sl, request.gid) == (2, 5, gid(0))
    for _ in range(2):
        server.send(answer_to(request.mad), 2)
    assert client.receive().mad[15] == 78
    assert status_of(client.ask(vendor(SET, tid=79), 3)) == 0x0c  # nobody takes that


def case_a_trap_is_repressed():
    issuer, manager = opened(SUBNET), opened(SUBNET, 1, methods=[TRAP])
    issuer.send(mad(SUBNET, TRAP, 2), 3, timeout=PATIENCE)
    trap = manager.receive().mad
    manager.send(trap[:3] + bytes([TRAP_REPRESS]) + trap[4:], 2)
    assert issuer.receive().mad[3] == TRAP_REPRESS


def case_long_messages_travel_in_segments():
    client, server = opened(VENDOR, rmpp=1), opened(VENDOR, 1, methods=[GET], rmpp=1)
    for tid, size in enumerate([0, 1, 216, 217, 100000]):
        data = os.urandom(size)
        client.send(vendor(GET, data, tid, (1, DATA, ACTIVE, 0, 0, 0)), 3, timeout=PATIENCE)
        assert server.is_readable(PATIENCE)
        if size > 216:
            fails(errno.ENOSPC, server.read)
        request = server.read(max(256, 40 + size))
        assert request.mad[40:] == data and request.length == HEADER.size + 40 + size
        server.send(answer_to(request.mad[:40]) + data[::-1], 2)
        assert client.receive(200000).mad[40:] == data[::-1]


def rmpp_of(packet):
    kind, flags, status, segment, extent = struct.unpack_from(">3BII", packet, 25)
    return kind, flags & 7, status, segment, extent


def case_a_program_does_rmpp_for_itself():
    sender, receiver = opened(VENDOR, rmpp=1), opened(VENDOR, 1, methods=[SEND], rmpp=1, flags=1)
    sender.send(vendor(SEND, bytes(500), rmpp=(1, DATA, ACTIVE, 0, 0, 0)), 3, timeout=50,
                retries=1000)

    def acknowledge(segment, window):
        receiver.send(vendor(SEND | RESPONSE, tid=int.from_bytes(first[8:16], "big"),
                             rmpp=(1, ACK, ACTIVE, 0, segment, window)), 2)

    def next_other_than(*segments):
        while rmpp_of(packet := receiver.receive().mad)[3] in segments and packet[25] == DATA:
            pass
        return rmpp_of(packet)

    first = receiver.receive().mad
    assert rmpp_of(first) == (DATA, ACTIVE | FIRST, 0, 1, 500 + 3 * 4)
    assert receiver.receive().mad == first  # for lack of an ACK
    acknowledge(1, 3)
    assert next_other_than(1) == (DATA, ACTIVE, 0, 2, 0)
    assert next_other_than(2) == (DATA, ACTIVE | LAST, 0, 3, 500 - 2 * 216 + 4)
    acknowledge(4, 9)
    assert next_other_than(2, 3)[:3] == (ABORT, ACTIVE, 123)


def case_bad_segments_are_aborted():
    sender = opened(VENDOR, rmpp=1, flags=1)
    receiver = opened(VENDOR, 1, methods=[SEND], rmpp=1)
    for rmpp, status in [((2, DATA, ACTIVE | FIRST, 0, 1, 0), 125), ((1, 9, ACTIVE, 0, 1, 0), 121),
                         ((1, DATA, ACTIVE | FIRST, 5, 1, 0), 124),
                         ((1, DATA, ACTIVE, 0, 1, 0), 120), ((1, ACK, ACTIVE, 0, 2, 1), 122)]:
        sender.send(vendor(SEND, rmpp=rmpp), 3)
        assert rmpp_of(sender.receive().mad)[:3] == (ABORT, ACTIVE, status)

    # A segment after a gap is dropped, and one that comes twice is acknowledged again.
    segments = (FIRST, 1, b"a"), (LAST, 3, b"x"), (FIRST, 1, b"x"), (LAST, 2, b"b")
    for flags, segment, byte in segments:
        sender.send(vendor(SEND, byte * 216, rmpp=(1, DATA, ACTIVE | flags, 0, segment, 14)), 3)
    assert [rmpp_of(sender.receive().mad)[3] for _ in range(3)] == [1, 1, 2]
    assert receiver.receive(1000).mad[40:] == b"a" * 216 + b"b" * 10


def case_bad_requests_get_their_status():
    file = opened(SUBNET)
    general = file.register(PERFORMANCE)
    port = file.ask(mad(SUBNET, GET, PORT_INFO), 3)[64:128]
    port = port[:32] + b"\x70\x02" + port[34:]  # so that it changes no state

    def changed(at, value):
        return bytes(40) + port[:at] + bytes([value]) + port[at + 1:]

    for packet, lid, status in [
            (mad(SUBNET, GET, NODE_INFO, version=2), 3, 0x04), (mad(SUBNET, SEND), 3, 0x08),
            (mad(SUBNET, GET, 0x77), 3, 0x0c), (mad(SUBNET, SET, NODE_INFO), 3, 0x0c),
            (mad(SUBNET, GET, 0x12), 3, 0x0c), (mad(SUBNET, GET, 0x20), 3, 0x0c),
            (mad(SUBNET, GET, PORT_INFO, 2), 3, 0x1c), (mad(SUBNET, GET, PORT_INFO, 255), 1, 0x1c),
            (mad(SUBNET, GET, PKEY_TABLE, 4), 3, 0x1c), (mad(SUBNET, GET, 0x19, 768), 1, 0x1c),
            (mad(SUBNET, SET, PORT_INFO, rest=changed(32, 0x73)), 3, 0x1c),  # ACTIVE to ARMED
            (mad(SUBNET, SET, PORT_INFO, rest=changed(16, 0xc0)), 3, 0x1c),  # a multicast LID
            (mad(SUBNET, SET, PORT_INFO, rest=changed(36, 0x60)), 3, 0x1c),  # an MTU of 8192
            (mad(SUBNET, SET, PORT_INFO, rest=changed(38, 1)), 3, 0),
            (mad(PERFORMANCE, GET, 0x12, version=3), 3, 0x04),
            (mad(PERFORMANCE, GET, 0x77), 3, 0x0c),
            (mad(PERFORMANCE, GET, 0x12, rest=bytes(41) + b"\2"), 3, 0x1c),
            (mad(ADMINISTRATION, GET, PATH, version=1), 1, 0x04),
            (query(0x13, PATH, [], b""), 1, 0x08),
            (query(SET, PATH, [], b""), 1, 0x0c), (query(GET, 0x77, [], b""), 1, 0x0c),
            (query(GET, NODE_INFO, [0], b"\0\x09"), 1, 0x300),
            (query(GET, PATH, [4, 5, 13], bytes(40) + bytes.fromhex("00030002000000000000 8007")),
             1, 0x300),  # no port is in that partition
            (query(GET, NODE_INFO, [], b""), 1, 0x400),
            (query(GET, PATH, [2], b"\1" * 24), 1, 0x500), (query(GET, PATH, [], b""), 3, 0x0c)]:
        answer = file.ask(packet, lid, agent=0 if packet[1] == SUBNET else general)
        assert status_of(answer) == status, (packet[:24].hex(), status_of(answer))
    assert (sysfs(1, "state"), sysfs(1, "lid")) == ("4: ACTIVE", "0x3")


def case_what_cannot_be_answered_is_counted():
    file = opened(DIRECTED)
    general = file.register(PERFORMANCE)
    lost = [(mad(SUBNET, GET, NODE_INFO, base=2), 3, 0), (mad(SUBNET, GET, NODE_INFO), 99, 0),
            (mad(SUBNET, GET, NODE_INFO), 3, general), (mad(PERFORMANCE, GET, 1), 3, 0),
            (vendor(SEND), 3, general), (vendor(GET | RESPONSE), 3, general),
            *((directed(path), 0xffff, 0) for path in ([2], [1, 9], [1, 255], [1, 0], [1, 2, 1]))]
    for packet, lid, agent in lost:
        file.send(packet, lid, agent)
    await_counter(0, "port_xmit_discards", len(lost))
    fails(errno.EINVAL, file.send, directed([1] * 64), 0xffff)
    answer = file.ask(directed([1, 2]), 0xffff)
    assert answer[4:8] == b"\x80\0\0\2" and answer[193:195] == b"\1\1" and not file.is_readable()


def case_a_datagram_has_a_partition():
    manager = opened(SUBNET)
    for lid, pkeys in (2, "ffff 0005 8006"), (3, "ffff 0006 0005"):
        manager.ask(mad(SUBNET, SET, PKEY_TABLE, rest=bytes(40) + bytes.fromhex(pkeys)), lid)
    client, server = opened(VENDOR), opened(VENDOR, 1, methods=[SEND])
    client.send(vendor(SEND), 3, pkey_index=1)
    client.send(mad(PERFORMANCE, GET, 1), 3, pkey_index=1)
    client.send(vendor(SEND, b"full"), 3, pkey_index=2)
    message = server.receive()
    assert (message.pkey_index, message.mad[40:44]) == (1, b"full")
    await_counter(1, "port_rcv_constraint_errors", 2)


def case_a_key_can_be_read_once_its_lease_has_run_out():
    def with_key(method, key, data=b""):
        return mad(SUBNET, method, PORT_INFO, rest=key.ljust(40, b"\0") + data)

    file, key = opened(SUBNET), b"a secret"
    port = bytearray(file.ask(with_key(GET, b""), 3)[64:128])
    port[:8], port[27], port[32:35] = key, 1, b"\x70\x02\x40"
    file.ask(with_key(SET, b"", port), 3)
    assert file.ask(with_key(GET, b""), 3)[64:72] == bytes(8)
    port[34] = 0x80
    assert file.ask(with_key(SET, key, port), 3)[64:72] == key
    started = time.monotonic()
    file.send(with_key(GET, b""), 3, timeout=100, retries=PATIENCE // 100)
    assert file.receive().mad[64:72] == key and time.monotonic() - started >= 1


def case_joining_and_leaving():
    file = opened(ADMINISTRATION)
    mgid = bytes.fromhex("ff12" + "07" * 14)
    named, complete = [0, 1, 16], [0, 1, 2, 6, 7, 12, 13, 16]

    def ask(method, components, state, group=mgid, device=0, mtu=0, pkey=0xffff):
        record = group + gid(device) + struct.pack(">IHBBH6xB", 7, 0, mtu, 0, pkey, state)
        answer = file.ask(query(method, MEMBER, components, record), 1)
        return status_of(answer) or (answer[56:72], answer[92:94].hex(), answer[104] & 15)

    assert ask(SET, [0, 1], 1) == ask(SET, named, 1) == 0x600
    assert ask(SET, complete, 2) == ask(SET, complete, 0) == 0x200  # neither makes a group
    assert ask(SET, complete, 1, group=b"\1" * 16) == ask(SET, complete, 1, pkey=0x8009) == 0x200
    assert ask(SET, complete + [4, 5], 1, mtu=0x83) == (mgid, "c001", 1)
    assert ask(SET, named + [4, 5], 1, device=1, mtu=0x84) == 0x200
    assert ask(SET, named, 2, device=1) == (mgid, "c001", 2)
    assert ask(SET, named, 4) == (mgid, "c001", 5)
    assert ask(DELETE, named, 1, device=1) == 0x200
    assert ask(DELETE, named, 1) == (mgid, "c001", 1)
    assert ask(GET, [0], 0) == 0x300  # it has ended with its last full member
    assert ask(SET, complete, 8, group=bytes(16))[0][:4] == bytes.fromhex("ff12a01b")
    for number in range(1022):
        assert ask(SET, complete, 1, group=mgid[:14] + number.to_bytes(2, "big"))[2] == 1
    assert ask(SET, complete, 1) == 0x100


def case_a_child_has_the_agents_and_leaves_its_parents_alone():
    client, server = opened(VENDOR), opened(VENDOR, 1, methods=[GET])
    client.send(vendor(GET, tid=1), 3, timeout=PATIENCE)
    parents = server.receive()
    if not os.fork():
        os.close(server.fd)
        assert client.ask(vendor(GET, tid=2), 3)[3] == GET | RESPONSE
        os._exit(0)
    server.send(answer_to(server.receive().mad), 2)
    assert os.wait()[1] == 0 and not client.is_readable()
    server.send(answer_to(parents.mad), 2)
    assert client.receive().mad[15] == 1


def case_issm_is_held_by_one_until_its_last_copy_goes():
    def is_manager():
        port = file.ask(mad(SUBNET, GET, PORT_INFO), 3)
        assert port[64 + 20:][:4].hex() == sysfs(1, "cap_mask")[2:]
        return bool(port[64 + 23] & 2)

    file, path = opened(SUBNET), "/dev/infiniband/issm1"
    holder = os.open(path, os.O_RDWR)
    fails(errno.EAGAIN, os.open, path, os.O_NONBLOCK)
    reader, writer = os.pipe()
    if not os.fork():
        os.read(reader, 1)
        os.kill(os.getpid(), 9)
    os.close(holder)
    assert is_manager()
    os.write(writer, b"x")
    holder = os.open(path, os.O_RDWR)  # which waits for the child's death
    assert is_manager()
    os.close(holder)
    assert not is_manager()


if __name__ == "__main__":
    globals()["case_" + sys.argv[1]]()
    print("passed")
