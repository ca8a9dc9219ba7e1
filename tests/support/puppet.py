"""Drives tests/programs/puppet.c: two connected processes that do as they are told."""
import subprocess


class Puppet:
    def __init__(self, fabric, *options, env=None):
        self.process = fabric.start("puppet", options=options, env=env, stdin=subprocess.PIPE)
        self.pid = self.process.pid
        self.lines_read = 0
        self.peer_pid, self.qpn, self.peer_qpn, self.key = map(int, self._read(1)[0].split())

    def _read(self, count):
        first, self.lines_read = self.lines_read, self.lines_read + count
        self.process.wait_for(lambda: self.process.stdout.count("\n") >= self.lines_read)
        return self.process.stdout.splitlines()[first:self.lines_read]

    def do(self, words):
        """Returns the outcome of each word."""
        self.process.popen.stdin.write(words.encode() + b"\n")
        self.process.popen.stdin.flush()
        return self._read(len(words.split()))

    def finish(self):
        self.process.popen.stdin.close()
        return self.process.wait()
