"""Runs in a guest: traffic on ordinary sockets that no packaged tool sends and checks.

    sockets.py receive tcp|smc ADDRESS SIZE     sockets.py join GROUP ADDRESS COUNT
    sockets.py send tcp|smc ADDRESS SIZE        sockets.py tell GROUP ADDRESS COUNT
    sockets.py offer FILE ADDRESS PORT
"""
import random
import socket
import sys

AF_SMC, SO_RCVBUFFORCE = 43, 33
PORT = 7000


def stream(kind):
    """Python can bind only families that it knows, and SMC takes IPv4's addresses."""
    descriptor = socket.socket(AF_SMC if kind == "smc" else socket.AF_INET).detach()
    return socket.socket(socket.AF_INET, socket.SOCK_STREAM, 0, descriptor)


def pattern(size):
    return random.Random(size).randbytes(size)


def receive(kind, address, size):
    with stream(kind) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address, PORT + (kind == "smc")))
        listener.listen()
        print("listening", flush=True)
        with listener.accept()[0] as peer:
            assert peer.makefile("rb").read(size) == pattern(size)
            peer.sendall(b"verified")
            peer.recv(1)


def send(kind, address, size):
    with stream(kind) as peer:
        peer.connect((address, PORT + (kind == "smc")))
        peer.sendall(pattern(size))
        print(peer.makefile("rb").read(8).decode())


def join(group, address, count):
    with socket.socket(type=socket.SOCK_DGRAM) as member:
        member.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 20)  # IPoIB takes 4 KiB for each
        member.bind((group, PORT))
        member.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP,
                          socket.inet_aton(group) + socket.inet_aton(address))
        print("joined", flush=True)
        while member.recv(2000) != pattern(1):
            pass
        print("heard", flush=True)
        for size in range(2, count + 2):
            while (datagram := member.recv(2000)) == pattern(1):
                pass
            assert datagram == pattern(size)


def tell(group, address, count):
    """With a count of 0 it only calls: the driver programs its filters some time after a join."""
    with socket.socket(type=socket.SOCK_DGRAM) as speaker:
        speaker.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(address))
        for size in range(1, count + 2):
            speaker.sendto(pattern(size), (group, PORT))


def offer(file, address, port):
    """Answers one TFTP read request (RFC 1350) with the file, whatever name it asks for."""
    with open(file, "rb") as source, socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((address, port))
        client = server.recvfrom(2000)[1]
        for number in range(1, 1 << 16):
            data, block = source.read(512), number.to_bytes(2, "big")
            server.sendto(b"\0\3" + block + data, client)
            while server.recv(2000) != b"\0\4" + block:  # the client repeats itself after a loss
                server.sendto(b"\0\3" + block + data, client)
            if len(data) < 512:
                break


if __name__ == "__main__":
    action, first, second, number = sys.argv[1:]
    actions = {"receive": receive, "send": send, "join": join, "tell": tell, "offer": offer}
    actions[action](first, second, int(number))
