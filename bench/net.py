#!/usr/bin/python3
"""perftest under --net beside UCX over TCP and plain UDP, between two network namespaces."""
import argparse
import contextlib
import json
import shlex
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from network import Host, Network, Unavailable
from options import parse_with_common_options
from programs import MIB, TIMEOUT, Failure, last_figures, output_of, started

PERFTEST_PORT = 18515  # UCX is given it too
IPV4_GID_INDEX = 3

# What is compared with what, and the ratio to reach: at most for a latency, at least otherwise.
RATIOS = [
    ("ib_send_lat", "tag_lat", 0.9),
    ("ib_write_bw", "tag_bw", 1.0),
    ("ib_send_bw", "tag_bw", 1.0),
    ("ib_read_bw", "tag_bw", 1.0),
    ("ib_send_lat", "bare", 2.0),
    ("ib_send_lat", "acked", 1.15),
    ("ib_send_lat", "gso-acked", 1.15),
    ("ib_write_bw", "stream", 0.6),
    ("ib_send_bw", "stream", 0.6),
    ("ib_read_bw", "stream", 0.6),
]


@dataclass(frozen=True)
class Side:
    host: Host
    cpu: int
    fabric: Path

    def command(self, *words: object) -> list[str]:
        return [*self.host.enter, "taskset", "-c", str(self.cpu), *map(str, words)]

    def listens(self) -> bool:
        tables = Path(f"/proc/{self.host.holder.pid}/net").glob("tcp*")
        return any(row[1].endswith(f":{PERFTEST_PORT:04X}") and row[3] == "0A"
                   for table in tables for row in map(str.split, table.read_text().splitlines()))


def run_pair(server: Side, first: list[str], second: list[str]) -> list[float]:
    """Returns the last line of numbers that the client printed."""
    with started(first) as serving:
        deadline = time.monotonic() + TIMEOUT
        while not server.listens():
            if serving.poll() is not None or time.monotonic() > deadline:
                raise Failure(f"{shlex.join(first)} did not listen:\n{output_of(serving)}")
            time.sleep(0.01)
        with started([*second, server.host.ipv4]) as asking:
            output = output_of(asking)
        output_of(serving)
    return last_figures(second, output)


def perftest(name: str, build: Path, server: Side, client: Side) -> float:
    """The median microseconds one way for 8 bytes, or GB/s for 1 MiB at MTU 4096."""
    is_latency = name.endswith("_lat")
    work = ["-s", 8, "-n", 30_000] if is_latency else ["-s", MIB, "-n", 2000, "-m", 4096, "-N"]
    row = run_pair(server, *(
        side.command(build / "softhca", "run", "--fabric", side.fabric, "--net",
                     side.host.interface, name, "-F", "-x", IPV4_GID_INDEX, *work)
        for side in (server, client)))
    return row[4] if is_latency else row[3] * MIB / 1e9


def ucx(test: str, _build: Path, server: Side, client: Side) -> float:
    """In the same units, over TCP."""
    size, count = (8, 30_000) if test == "tag_lat" else (MIB, 2000)
    row = run_pair(server, *(
        side.command("env", "UCX_TLS=tcp", f"UCX_NET_DEVICES={side.host.interface}", "ucx_perftest",
                     "-f", "-t", test, "-s", size, "-n", count, "-w", count // 10,
                     "-p", PERFTEST_PORT)
        for side in (server, client)))
    return row[1] if test == "tag_lat" else row[5] * MIB / 1e9


def plain_udp(mode: str, build: Path, server: Side, client: Side) -> float:
    """In the same units. bench/udp_peer.c explains the modes."""
    program, count = build / "bench/udp_peer", 2000 if mode == "stream" else 30_000
    addresses = server.host.ipv4, client.host.ipv4
    with started(server.command(program, mode, "server", *addresses, count)) as serving:
        assert serving.stdout
        serving.stdout.readline()
        with started(client.command(program, mode, "client", *addresses[::-1], count)) as asking:
            figure = float(output_of(asking))
    return figure * MIB / 1e9 if mode == "stream" else figure


def measure(build: Path, cpus: list[int], rounds: int) -> dict[str, list[float]]:
    """The order is reversed in each round, so that drift favours nobody."""
    samples: dict[str, list[float]] = {name: [] for ratio in RATIOS for name in ratio[:2]}
    order = list(samples)
    with (contextlib.closing(Network(mtu=9000)) as network,
          tempfile.TemporaryDirectory(prefix="softhca-bench-") as directory):
        server, client = (Side(network.add_host(), cpu, Path(directory, str(number)))
                          for number, cpu in enumerate(cpus))
        for done in range(rounds):
            if sys.stderr.isatty():
                print(f"round {done + 1} of {rounds}\r", end="", file=sys.stderr)
            for name in order:
                program = {"ib": perftest, "tag": ucx}.get(name.split("_")[0], plain_udp)
                samples[name].append(program(name, build, server, client))
            order.reverse()
    return samples


def report(samples: dict[str, list[float]]) -> None:
    line = "{:<12} {:>7}  {:<10} {:>7}  {:<5} {:>6}  {}"
    print(line.format("softhca", "", "peer", "", "unit", "ratio", "goal"))
    for name, mode, goal in RATIOS:
        ours, peer = statistics.median(samples[name]), statistics.median(samples[mode])
        unit, sign, reached = (("GB/s", ">=", ours / peer >= goal) if name.endswith("_bw")
                               else ("us", "<=", ours / peer <= goal))
        print(line.format(name, f"{ours:.2f}", mode, f"{peer:.2f}", unit, f"{ours / peer:.2f}",
                          f"{sign} {goal:.2f}, {'reached' if reached else 'missed'}"))


def main() -> int:
    arguments = parse_with_common_options(argparse.ArgumentParser(description=__doc__))
    try:
        samples = measure(arguments.build.resolve(), arguments.cpus, arguments.rounds)
    except (Failure, Unavailable) as failure:
        print(failure, file=sys.stderr)
        return 1
    report(samples)
    if arguments.json:
        arguments.json.write_text(json.dumps(samples, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
