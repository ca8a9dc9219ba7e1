"""Child processes of tests: bounded in time, with their output kept, and ended by pid."""
import contextlib
import os
import random
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

TIMEOUT = 120  # seconds; only a hang should reach it, even on a loaded machine

RPING_RACE = "rdma_get_cm_event: Bad file descriptor\n"

# Tests run programs as an ordinary user: the caller, or `nobody` in place of root.
IS_ROOT = os.geteuid() == 0
USER, GROUP = (65534, 65534) if IS_ROOT else (os.geteuid(), os.getegid())
AS_USER = {"user": USER, "group": GROUP, "extra_groups": []} if IS_ROOT else {}


def wait_until(condition, what, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.01)


def free_port():
    """Below the kernel's ephemeral ports, and in a range that no other worker of this run uses."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    for _ in range(100):
        port = 20000 + 1000 * (worker % 12) + random.randrange(1000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no TCP port is free")


class Process:
    """Leads a process group. Its output goes to files, so it can be read at any time."""

    def __init__(self, command, **popen_arguments):
        self.command = [str(word) for word in command]
        self._stdout, self._stderr = tempfile.TemporaryFile(), tempfile.TemporaryFile()
        popen_arguments.setdefault("stdin", subprocess.DEVNULL)
        self.popen = subprocess.Popen(self.command, stdout=self._stdout, stderr=self._stderr,
                                      start_new_session=True, **popen_arguments)
        self.pid = self.popen.pid

    @staticmethod
    def _read(file):
        size = os.fstat(file.fileno()).st_size
        return os.pread(file.fileno(), size, 0).decode(errors="replace")

    @property
    def stdout(self):
        return self._read(self._stdout)

    @property
    def stderr(self):
        return self._read(self._stderr)

    @property
    def returncode(self):
        """None while it runs, and minus the signal if one ended it. The process stays a zombie
        until close(), so that nobody else can get its pid."""
        if self.popen.returncode is not None:
            return self.popen.returncode
        end = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return end and (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status)

    @property
    def has_succeeded(self):
        """rping, its work done, closes its event channel under the thread that reads it. Now and
        then that thread ends the process first."""
        return self.returncode == 0 or ("rping" in self.command and self.returncode == 255 and
                                        self.stderr.endswith(RPING_RACE))

    def __repr__(self):
        return (f"{shlex.join(self.command)}\nstatus: {self.returncode}\n"
                f"stdout: {self.stdout[-4000:]}\nstderr: {self.stderr[-4000:]}")

    def wait(self, check=True, timeout=TIMEOUT):
        """Returns the process once it has ended; with `check`, it must have succeeded."""
        wait_until(lambda: self.returncode is not None, self, timeout)
        assert not check or self.has_succeeded, repr(self)
        return self

    def wait_for(self, condition, timeout=TIMEOUT):
        """Waits for `condition()`, and fails at once if the process ends without it."""
        wait_until(lambda: condition() or self.returncode is not None, self, timeout)
        assert condition(), f"ended too early: {self}"

    def wait_for_output(self, text, timeout=TIMEOUT):
        self.wait_for(lambda: text in self.stdout or text in self.stderr, timeout)

    def wait_for_listener(self, port):
        """Looks in the kernel's table: a trial connection would use up a one-shot server."""
        def listens():
            rows = []
            for table in "tcp", "tcp6":
                with contextlib.suppress(OSError):
                    rows += Path(f"/proc/{self.pid}/net/{table}").read_text().splitlines()
            return any(row[1].endswith(f":{port:04X}") and row[3] == "0A"
                       for row in map(str.split, rows))

        self.wait_for(listens)

    def send_signal(self, number):
        if self.popen.returncode is None:
            os.kill(self.pid, number)
            if number == signal.SIGSTOP:  # its other threads run until one has taken the signal
                os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def close(self):
        """Kills what is left of the group."""
        if self.popen.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.popen.wait()
        if self.popen.stdin:
            self.popen.stdin.close()
        self._stdout.close()
        self._stderr.close()
