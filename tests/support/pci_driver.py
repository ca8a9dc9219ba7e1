"""The smallest machine and driver that can work `softhca pci`, so that tests can make mistakes."""
import array
import mmap
import os
import socket
import struct

from processes import TIMEOUT, wait_until

PAGE, MEMORY = 4096, 16 << 20
BAR0, BAR2, CONFIG = 0, 2, 7
INTX, MSIX = 0, 2
HCR, OWNER, RESET, CLEAR_INTERRUPT = 0x80680, 0x8069c, 0xf0010, 0xf00dc
ICM_QPS, ICM_SRQS, ICM_CQS, ICM_EQS, ICM_MPTS, ICM_MTTS = (n << 16 for n in (0, 2, 3, 4, 5, 6))
UAR, PD, KEY, EQ = 128, 7, 0x10000, 4  # KEY is a region over all memory, by bus address
MAC, GID = bytes.fromhex("020000000001"), bytes.fromhex("00000000000000000000ffffc0000201")
RC, UC, UD, MLX = 0, 1, 3, 7
NOP, WRITE, SEND, LARGE_SEND, READ, FAST_REGISTER, INVALIDATE = 0, 8, 0xa, 0xe, 0x10, 0x19, 0x1b
SIGNALED, SOLICITED, CHECKSUMS = 0xc, 0x2, 0x30
PROFILE = [
    (0, "B", 2), (0x30, "Q", ICM_QPS | 9), (0x48, "Q", ICM_SRQS | 9), (0x50, "Q", ICM_CQS | 9),
    (0x80, "Q", ICM_EQS | 6), (0x97, "B", 4), (0xd0, "III", 7, 6, 1 << 27 | 7),
    (0xf0, "QI", ICM_MPTS, 10), (0x100, "Q", ICM_MTTS), (0x12a, "B", 8)]
A0_STEERING = [(0xd8, "B", 0)]

OPCODES = dict(
    QUERY_DEV_CAP=0x3, QUERY_FW=0x4, INIT_HCA=0x7, CLOSE_HCA=0x8, INIT_PORT=0x9, SET_PORT=0xc,
    SW2HW_MPT=0xd, QUERY_MPT=0xe, WRITE_MTT=0x11, READ_MCG=0x25, SYNC_TPT=0x2f,
    HW2SW_MPT=0xf, MAP_EQ=0x12, SW2HW_EQ=0x13, HW2SW_EQ=0x14, SW2HW_CQ=0x16,
    HW2SW_CQ=0x17, RST2INIT=0x19, INIT2RTR=0x1a, RTR2RTS=0x1b, TO_ERR=0x1e, TO_RST=0x21,
    QUERY_QP=0x22, WRITE_MCG=0x26, MGID_HASH=0x27, NOP=0x31, SW2HW_SRQ=0x35, SET_VLAN_FLTR=0x47,
    SET_MCAST_FLTR=0x48, RUN_FW=0xff6, UNMAP_ICM=0xff9, MAP_ICM=0xffa, MAP_ICM_AUX=0xffc,
    SET_ICM_SIZE=0xffd, MAP_FA=0xfff, CONF_SPECIAL_QP=0x23, MAD_IFC=0x24, QUERY_PORT=0x43,
    CLOSE_PORT=0xa, SET_NODE=0x5a)


def layout(*fields):
    """Zeroes, but for each (offset, struct format, values...), big-endian."""
    data = bytearray(PAGE)
    for offset, form, *values in fields:
        struct.pack_into(">" + form, data, offset, *values)
    return data


def pointer(address, length, key=KEY):
    return struct.pack(">IIQ", length, key, address)


def inline(data):
    segment = struct.pack(">I", 1 << 31 | len(data)) + data
    return segment + bytes(-len(segment) % 16)


def remote(address, key=KEY):
    return struct.pack(">QI4x", address, key)


def datagram(gid, mac, qpn, qkey):
    return struct.pack(">B10xB4x16sII2x6s", 1, 64, gid, qpn, qkey, mac)


def mtt_of(address):
    """Entry N of the MTT is page N of memory."""
    return address // PAGE * 8


class Machine:
    """A vfio-user client with some memory."""

    def __init__(self, path, share=True):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(TIMEOUT)
        wait_until(lambda: self.socket.connect_ex(str(path)) == 0, "the card to listen")
        self.files = [os.memfd_create("guest"), *(os.eventfd(0, os.EFD_NONBLOCK) for _ in "ab")]
        os.ftruncate(self.files[0], MEMORY)
        self.memory, self.free = mmap.mmap(self.files[0], MEMORY), PAGE
        self.request(1, bytes(4))
        self.request(2, struct.pack("<IIQQQ", 32, 3, 0, 0, MEMORY), self.files[:share])
        for kind, file in zip((INTX, MSIX), self.files[1:]):
            self.request(8, struct.pack("<5I", 20, 0x24, kind, 0, 1), [file])

    def close(self):
        self.socket.close()
        while self.files:
            os.close(self.files.pop())

    def request(self, command, body=b"", files=()):
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))] if files else []
        self.socket.sendmsg([struct.pack("<HHIII", 0, command, 16 + len(body), 0, 0), body], rights)
        reply = self.socket.recv(8192)
        if error := struct.unpack_from("<I", reply, 12)[0]:
            raise OSError(error, os.strerror(error))
        return reply[16:]

    def read(self, region, offset, size=4):
        return self.request(9, struct.pack("<QII", offset, region, size))[16:]

    def write(self, region, offset, data):
        self.request(10, struct.pack("<QII", offset, region, len(data)) + data)

    def unmask_line(self):
        self.request(8, struct.pack("<5I", 20, 0x11, INTX, 0, 1))

    def interrupts(self, kind):
        """How many have come since the last call."""
        try:
            return os.eventfd_read(self.files[1 if kind == INTX else 2])
        except BlockingIOError:
            return 0

    def allocate(self, size=PAGE, alignment=PAGE):
        address = self.free + -self.free % alignment
        self.free = address + size
        return address

    def put(self, address, data):
        self.memory[address:address + len(data)] = data
        return address

    def get(self, address, size):
        return self.memory[address:address + size]


class Driver(Machine):
    def __init__(self, path, **options):
        super().__init__(path, **options)
        self.toggle, self.numbers = 0, iter(range(0x40, 0x200))
        self.inbox, self.outbox = self.allocate(), self.allocate()
        self.write(CONFIG, 4, b"\x06\x00")  # memory and bus mastering

    def post(self, name, modifier=0, variant=0, given=0, event=False, token=0x1234):
        """Starts a command. `given` is a mailbox's bytes, or the input parameter."""
        if not isinstance(given, int):
            given = self.put(self.inbox, given)
        self.toggle ^= 1
        go = 1 << 23 | event << 22 | self.toggle << 21 | variant << 12 | OPCODES.get(name, name)
        self.write(BAR0, HCR, struct.pack(">QIQII", given, modifier, self.outbox, token << 16, go))

    def is_busy(self):
        self.result, _, last = struct.unpack(">QII", self.read(BAR0, HCR + 12, 16))
        assert last >> 21 & 1 == self.toggle
        self.status = last >> 24
        return bool(last >> 23 & 1)

    def attempt(self, *arguments, **keywords):
        """Returns the status."""
        self.post(*arguments, **keywords)
        wait_until(lambda: not self.is_busy(), "the command")
        return self.status

    def command(self, *arguments, **keywords):
        assert self.attempt(*arguments, **keywords) == 0

    def give_pages(self, name, log_pages):
        address = self.allocate(PAGE << log_pages, PAGE << log_pages)
        self.command(name, 1, given=struct.pack(">QQ", 0, address | log_pages))
        return address

    def start(self, msix=True, roce_version=2, mac=MAC, gid=GID, profile=()):
        self.open(msix, profile)
        self.command("SET_PORT", 0x201, 1, layout((0, "H6s", 0x8000, mac)))
        self.command("SET_PORT", 0xd01 if roce_version == 2 else 0x501, 1,
                     layout((0, "16s", gid), (27, "B", roce_version & 2)))
        self.command("INIT_PORT", 1)
        self.roce_version = roce_version
        return self

    def open(self, msix=True, profile=()):
        """Leaves the port closed. `profile` has more fields for INIT_HCA."""
        self.write(CONFIG, 0x9e, struct.pack("<H", msix << 15))
        self.give_pages("MAP_FA", 6)
        self.command("RUN_FW")
        self.command("SET_ICM_SIZE", given=1 << 20)
        self.give_pages("MAP_ICM_AUX", 0)
        self.icm = self.give_pages("MAP_ICM", 7)
        self.put(self.icm + ICM_MTTS, b"".join(struct.pack(">Q", address | 1)
                                               for address in range(0, MEMORY, PAGE)))
        self.command("INIT_HCA", given=layout(*PROFILE, *profile))
        self.command("SW2HW_MPT", KEY >> 8, given=layout((0, "IIIIQQ", 0x7f00, 0, KEY >> 8, PD, 0,
                                                          2 ** 64 - 1)))
        self.roce_version = 1
        self.eq = Eq(self, EQ, 6)
        self.command("MAP_EQ", EQ, given=2 ** 64 - 1 & ~(1 << 9))  # all but port changes

    def doorbell(self, offset, *words, uar=UAR):
        self.write(BAR2, uar * PAGE + offset, struct.pack(f">{len(words)}I", *words))

    def attach(self, group, qp):
        self.command("MGID_HASH", given=group)
        self.command("WRITE_MCG", self.result,
                     given=layout((4, "I", 1), (16, "16sI", group, qp.number)))

    def steer(self, mac, qp):
        gid = bytes([0, 0, 0, 0, 0, 1, 0, 0 if mac[0] & 1 else 2, 0, 0]) + mac
        self.command("MGID_HASH", given=gid)
        self.command("WRITE_MCG", self.result,
                     given=layout((4, "I", 1 << 30 | 1), (16, "16sI", gid, qp.number)))

    def connected_pair(self, **options):
        first, second = Qp(self, **options), Qp(self, **options)
        first.connect(second.number)
        second.connect(first.number)
        return first, second


class Ring:
    def __init__(self, driver, number, log_size, offset):
        self.driver, self.number, self.size, self.consumed = driver, number, 1 << log_size, 0
        self.address = driver.allocate(offset + 32 * self.size) + offset

    def peek(self, ahead=0):
        count = self.consumed + ahead
        at = self.address + count % self.size * 32
        is_new = self.driver.memory[at + 31] >> 7 == count // self.size % 2
        return self.driver.get(at, 32) if is_new else None

    def take(self):
        wait_until(self.peek, "an entry")
        entry = self.peek()
        self.consumed += 1
        return entry


class Eq(Ring):
    def __init__(self, driver, number, log_size, offset=0, fields=()):
        super().__init__(driver, number, log_size, offset)
        driver.command("SW2HW_EQ", number, given=layout(
            (2, "B", 9), (8, "IB", offset, log_size), (28, "I", mtt_of(self.address)), *fields))

    def event(self):
        """The type, and the object's number."""
        return struct.unpack_from(">xBxxI", self.take())

    def acknowledge(self, arm=True):
        self.driver.doorbell(0x800 + self.number % 4 * 8, arm << 31 | self.consumed,
                             uar=self.number // 4)


class Cq(Ring):
    def __init__(self, driver, log_size=6, offset=0, fields=()):
        super().__init__(driver, next(driver.numbers), log_size, offset)
        self.record = driver.allocate()
        self.context = layout((8, "II", offset, log_size << 24 | UAR), (23, "B", EQ),
                              (28, "I", mtt_of(self.address)), (56, "Q", self.record), *fields)
        driver.command("SW2HW_CQ", self.number, given=self.context)

    def take(self):
        entry = super().take()
        self.driver.put(self.record, struct.pack(">I", self.consumed))
        return entry

    def syndrome(self):
        entry = self.take()
        return entry[27] if entry[31] & 0x1f == 0x1e else 0

    def arm(self, sequence, solicited=False):
        request = sequence << 28 | (1 if solicited else 2) << 24 | self.number
        self.driver.doorbell(0x20, request, self.consumed)


class Qp:
    """In INIT, with 16 places of 64 bytes for sends, and 16 receives of one segment."""

    def __init__(self, driver, service=RC, log_cq_size=6, fields=(), offset=0, cq=None, number=0):
        self.driver, self.number = driver, number or next(driver.numbers)
        self.cq = cq or Cq(driver, log_cq_size)
        self.address, self.record = driver.allocate(PAGE + offset) + offset, driver.allocate()
        self.sent = self.posted = 0
        driver.put(self.address, b"\xff" * 1024)
        self.fields = [
            (0, "II", service << 16, PD), (8, "BBBB", 3 << 5 | 30, 4 << 3, 4 << 3 | 2, 0),
            (11, "BI", 0x80 * (driver.roce_version - 1), UAR), (32, "B", 20 << 3),
            (112, "I", 7 << 16 | 7 << 13 | 1 << 11), (124, "I", self.cq.number),
            (144, "II", 0xe000 | offset, 1 << 24), (156, "IQ", self.cq.number, self.record),
            (204, "I", mtt_of(self.address)), *fields]
        driver.command("RST2INIT", self.number, given=self.mailbox())

    def mailbox(self, *fields):
        return bytes(8) + layout(*self.fields, *fields)[:248]

    def connect(self, peer=0, gid=GID, mac=MAC):
        path = [(20, "I", peer), (35, "B", 64), (40, "16s", gid), (62, "6s", mac)] if peer else []
        for transition in "INIT2RTR", "RTR2RTS":
            self.driver.command(transition, self.number, given=self.mailbox(*path))
        return self

    def post(self, opcode, segments=b"", flags=SIGNALED, size=None, vlan=0, ring=True):
        size = 1 + len(segments) // 16 if size is None else size
        wqe = struct.pack(">IHBBII", self.sent // 16 % 2 << 31 | opcode, vlan, 0x40 * bool(vlan),
                          size, flags, 0) + segments
        for start in reversed(range(0, len(wqe), 64)):
            part = wqe[start:start + 64]
            self.driver.put(self.address + (self.sent + start // 64) % 16 * 64, part)
        self.sent += (len(wqe) + 63) // 64
        if ring:
            self.ring()

    def ring(self):
        self.driver.doorbell(0x14, self.number << 8)

    def stamp(self):
        """Marks the whole queue as software's, once all that was posted is done."""
        for count in range(self.sent, self.sent + 16):
            self.driver.put(self.address + count % 16 * 64,
                            struct.pack(">I", 0x7fffffff | (count // 16 + 1) % 2 << 31))

    def post_receive(self, size=2048):
        address = self.driver.allocate(size)
        self.driver.put(self.address + 1024 + self.posted % 16 * 16, pointer(address, size))
        self.posted += 1
        self.driver.put(self.record, struct.pack(">I", self.posted))
        return address

    def state(self):
        self.driver.command("QUERY_QP", self.number)
        return self.driver.memory[self.driver.outbox + 8] >> 4


class Cable:
    """The other end of the card's cable."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(TIMEOUT)
        wait_until(lambda: self.socket.connect_ex(str(path)) == 0, "the cable")
        wait_until(lambda: not path.exists(), "the card to accept")
        self.frames = self.socket.makefile("rb")

    def close(self):
        self.frames.close()
        self.socket.close()

    def send(self, frame):
        self.socket.sendall(struct.pack(">I", len(frame)) + frame)

    def receive(self):
        return self.frames.read(int.from_bytes(self.frames.read(4), "big"))
