"""RoCE v2 packets, read and made without any of the product's code."""
import ctypes
import socket
import struct
import threading
import zlib

from network import ROCE_PORT

ETH_P_ALL, ETHERNET_SIZE = 3, 14
SOL_PACKET, PACKET_IGNORE_OUTGOING = 263, 23
IP_MTU_DISCOVER, IP_PMTUDISC_DO = 10, 2
SEND_ONLY, WRITE_ONLY, READ_REQUEST, READ_RESPONSE_ONLY = 0x04, 0x0a, 0x0c, 0x10
ACK, ATOMIC_ACK, FETCH_ADD = 0x11, 0x12, 0x14


def icrc(packet):
    """For a packet from its IP header up to the ICRC."""
    masked = bytearray(packet)
    if packet[0] >> 4 == 4:
        udp, variant = 20, [1, 8, 10, 11]
    else:
        udp, variant = 40, [1, 2, 3, 7]
        masked[0] |= 0x0f
    for offset in *variant, udp + 6, udp + 7, udp + 8 + 4:
        masked[offset] = 0xff
    return struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked))


def is_roce(frame):
    protocol, udp = {b"\x08\x00": (23, 34), b"\x86\xdd": (20, 54)}.get(frame[12:14], (0, 0))
    return (udp > 0 and frame[protocol] == socket.IPPROTO_UDP
            and frame[udp + 2:udp + 4] == ROCE_PORT.to_bytes(2, "big"))


class Sniffer:
    """Calls `take` with each frame that passes an interface, while its `with` block runs."""

    def __init__(self, namespace, interface, take, incoming_only=False):
        self.socket = namespace.make_socket(socket.AF_PACKET, socket.SOCK_RAW)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        # Python would look the interface's name up in our own namespace.
        self.index = int(namespace.configure(f"cat /sys/class/net/{interface}/ifindex"))
        bind_to_index(self.socket, self.index)
        if incoming_only:
            self.socket.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
        self.socket.settimeout(0.05)
        self.take, self.stopping = take, False
        self.thread = threading.Thread(target=self.listen)

    def listen(self):
        while True:
            try:
                self.take(self.socket.recv(65536))
            except TimeoutError:
                if self.stopping:
                    return

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.stopping = True
        self.thread.join()
        self.socket.close()


def bind_to_index(packet_socket, index):
    address = struct.pack("HHi12x", socket.AF_PACKET, socket.htons(ETH_P_ALL), index)
    assert ctypes.CDLL(None).bind(packet_socket.fileno(), address, len(address)) == 0


def write_pcap(path, frames):
    header = struct.pack("<IHHiIII", 0xa1b2c3d4, 2, 4, 0, 0, 65535, 1)
    path.write_bytes(header + b"".join(
        struct.pack("<IIII", 0, 0, len(frame), len(frame)) + frame for frame in frames))


class HandmadePeer:
    """A requester on a test host, which sends whatever packets it is told to."""

    QPN = 0x123

    def __init__(self, host, destination):
        self.addresses = socket.inet_aton(host.ipv4) + socket.inet_aton(destination)
        self.destination = destination, ROCE_PORT
        self.card = f"::ffff:{host.ipv4} {self.QPN} 0 0 0"
        self.socket = host.make_socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO)
        self.socket.bind((host.ipv4, ROCE_PORT))
        self.socket.settimeout(60)

    def close(self):
        self.socket.close()

    def make(self, opcode, qpn, psn, body=b""):
        transport = struct.pack(">BxHII", opcode, 0xffff, qpn, 1 << 31 | psn) + body
        size = 8 + len(transport) + 4
        ip = struct.pack(">BxHHHxBxx", 0x45, 20 + size, 0, 0x4000, socket.IPPROTO_UDP)
        udp = struct.pack(">HHHxx", ROCE_PORT, ROCE_PORT, size)
        return transport + icrc(ip + self.addresses + udp + transport)

    def send(self, datagram):
        self.socket.sendto(datagram, self.destination)

    def ask(self, *what):
        """Sends a request. Returns the answer's opcode, PSN, syndrome and data."""
        self.send(self.make(*what))
        answer = self.socket.recv(65536)
        return answer[0], int.from_bytes(answer[9:12], "big"), answer[12], answer[16:-4]
