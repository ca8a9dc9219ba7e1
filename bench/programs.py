"""Running the programs that are measured, each side pinned to a CPU, and reading their figures."""
import contextlib
import shlex
import socket
import subprocess
import time
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Callable, Iterator, Sequence

TIMEOUT = 120
MIB = 1 << 20  # what both perftest and ucx_perftest mean by MB


class Unit(Enum):
    LATENCY = "us"  # the mean: one way, or a round trip for a READ or an atomic
    RATE = "M/s"
    BANDWIDTH = "GB/s"


class Failure(Exception):
    """A program gave no figure."""


@dataclass(frozen=True)
class Machine:
    build: Path
    fabric: Path
    cpus: tuple[int, int]  # the server's and the client's

    def launcher(self, options: str = "") -> list[str]:
        return [str(self.build / "softhca"), "run", "--fabric", str(self.fabric), *options.split()]


@dataclass(frozen=True)
class Program:
    label: str
    measure: Callable[[Machine, Unit], float]


@contextlib.contextmanager
def started(command: Sequence[str]) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                          text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process: "subprocess.Popen[str]") -> str:
    try:
        output, _ = process.communicate(timeout=TIMEOUT)
    except subprocess.TimeoutExpired as error:
        raise Failure(str(error)) from error
    if process.returncode != 0:
        raise Failure(f"{process.args!r} ended with {process.returncode}:\n{output}")
    return output


def last_figures(command: Sequence[str], output: str) -> list[float]:
    for line in reversed(output.splitlines()):
        with contextlib.suppress(ValueError):
            if numbers := [float(word) for word in line.split()]:
                return numbers
    raise Failure(f"{shlex.join(command)} printed no figures:\n{output}")


def listens(port: int) -> bool:
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists()
            for line in table.read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def run_pair(machine: Machine, command: Sequence[str]) -> list[float]:
    """Returns the last line of numbers that the client printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server_command, client_command = (["taskset", "-c", str(cpu), *command, "-p", str(port)]
                                      for cpu in machine.cpus)
    with started(server_command) as server:
        deadline = time.monotonic() + TIMEOUT
        while not listens(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise Failure(f"{shlex.join(command)} did not listen:\n{output_of(server)}")
            time.sleep(0.01)
        with started([*client_command, "127.0.0.1"]) as client:
            output = output_of(client)
        output_of(server)
    return last_figures(command, output)


def run_on_both_cpus(machine: Machine, command: Sequence[str]) -> float:
    with started(["taskset", "-c", ",".join(map(str, machine.cpus)), *command]) as process:
        return last_figures(command, output_of(process))[0]


def perftest(command: str, size: int, count: int, options: str | None = "") -> Program:
    """One of perftest's programs, under `softhca run OPTIONS`; or with None, on a real device."""
    def measure(machine: Machine, unit: Unit) -> float:
        no_peak = [] if unit is Unit.LATENCY else ["-N"]  # finding it takes quadratic time
        launcher = [] if options is None else machine.launcher(options)
        row = run_pair(machine, [
            *launcher, *command.split(), "-F", "-s", str(size), "-n", str(count), *no_peak])
        if unit is Unit.LATENCY:
            return row[5]
        return row[4] if unit is Unit.RATE else row[3] * MIB / 1e9

    return Program(f"{options or ''} {command}".strip(), measure)


def ucx(test: str, size: int, count: int, transports: str = "posix,cma,self",
        options: str | None = None) -> Program:
    """With `options`, which are those of `softhca run`, it runs on softhca."""
    def measure(machine: Machine, unit: Unit) -> float:
        row = run_pair(machine, [*([] if options is None else machine.launcher(options)),
                                 "env", f"UCX_TLS={transports}", "ucx_perftest", "-f", "-t", test,
                                 "-s", str(size), "-n", str(count), "-w", str(count // 10)])
        if unit is Unit.LATENCY:
            return row[3]
        return row[7] / 1e6 if unit is Unit.RATE else row[5] * MIB / 1e9

    return Program(f"{test} ({transports})", measure)


def baseline(mechanism: str, count: int) -> Program:
    def measure(machine: Machine, unit: Unit) -> float:
        with started([str(machine.build / "bench/baseline"), mechanism, str(count),
                      *map(str, machine.cpus)]) as process:
            microseconds = float(output_of(process))
        return microseconds if unit is Unit.LATENCY else MIB / microseconds / 1e3

    return Program(mechanism if mechanism == "memcpy" else f"{mechanism} ping-pong", measure)


def own(command: str) -> Program:
    """A program of this folder that prints its one figure, under softhca."""
    name, *arguments = command.split()

    def measure(machine: Machine, unit: Unit) -> float:
        return run_on_both_cpus(
            machine, [*machine.launcher(), str(machine.build / "bench" / name), *arguments])

    return Program(command, measure)


def allreduce(size: int, count: int, transports: str) -> Program:
    """Two ranks of Open MPI over UCX. Debian's takes UCX only when it is told to."""
    def measure(machine: Machine, unit: Unit) -> float:
        return run_on_both_cpus(machine, [
            *(machine.launcher() if "verbs" in transports else []),
            "mpirun", "--allow-run-as-root", "-n", "2", "--use-hwthread-cpus",
            "--bind-to", "hwthread", "--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any",
            "--mca", "pml_ucx_devices", "any", "--mca", "btl", "self",
            "-x", f"UCX_TLS={transports}",
            str(machine.build / "bench/allreduce"), str(size), str(count)])

    return Program(f"allreduce ({transports.split(',')[0]})", measure)
