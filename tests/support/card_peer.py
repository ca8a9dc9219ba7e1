"""A program of the host, for a card or its guest to talk to."""
import subprocess

SIZE = 1 << 16


def pattern(seed, size=SIZE):
    return bytes((i % 251 + seed) % 256 for i in range(size))


class Program:
    """A running tests/programs/card_peer."""

    def __init__(self, machine, kind, **arguments):
        self.process = machine.start("card_peer", kind, stdin=subprocess.PIPE, **arguments)
        self.lines = 0
        self.qpn, self.buffer, self.key = map(int, self.answer().split())

    def answer(self):
        self.lines += 1
        self.process.wait_for(lambda: self.process.stdout.count("\n") >= self.lines)
        return self.process.stdout.splitlines()[self.lines - 1]

    def do(self, *lines):
        """Returns the answer to the last line."""
        self.process.popen.stdin.write("".join(f"{line}\n" for line in lines).encode())
        self.process.popen.stdin.flush()
        return [self.answer() for _ in lines][-1]

    def contents(self, size=SIZE):
        return bytes.fromhex(self.do(f"show {size}"))
