#!/usr/bin/python3
"""Unmodified perftest on softhca beside its peers: medians of alternating rounds, and ratios."""
import argparse
import fnmatch
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from options import parse_with_common_options
from programs import (MIB, Failure, Machine, Program, Unit, allreduce, baseline, own, perftest,
                      ucx)


@dataclass(frozen=True)
class Row:
    name: str
    unit: Unit
    ours: Program
    peer: Program | None  # without one, the goal is for the figure itself
    goal: float  # for ours / peer: at most for latency, at least otherwise

    def reaches_goal(self, ratio: float) -> bool:
        return ratio <= self.goal if self.unit is Unit.LATENCY else ratio >= self.goal


ROWS = [
    Row("send-lat", Unit.LATENCY, perftest("ib_send_lat", 8, 200_000),
        ucx("tag_lat", 8, 200_000), 1.0),
    Row("send-rate", Unit.RATE, perftest("ib_send_bw", 8, 1_000_000),
        ucx("tag_bw", 8, 1_000_000), 1.2),
    *(Row(f"{operation}-bw-{label}", Unit.BANDWIDTH, perftest(f"ib_{operation}_bw", size, count),
          ucx("tag_bw", size, count), 0.95)
      for label, size, count in (("64k", 64 << 10, 30_000), ("1m", MIB, 3000))
      for operation in ("send", "write", "read")),
    Row("write-lat", Unit.LATENCY, perftest("ib_write_lat", 8, 50_000),
        baseline("process_vm_writev", 50_000), 1.2),
    Row("zc-write-lat", Unit.LATENCY, perftest("ib_write_lat", 8, 200_000, "--zero-copy"),
        ucx("tag_lat", 8, 200_000), 0.7),
    *(Row(f"zc-{operation}-bw", Unit.BANDWIDTH,
          perftest(f"ib_{operation}_bw", MIB, 5000, "--zero-copy"), baseline("memcpy", 5000), 0.8)
      for operation in ("write", "read")),
    Row("ring-bw-1m", Unit.BANDWIDTH, perftest("ib_send_bw", MIB, 3000, "--link ring"),
        ucx("tag_bw", MIB, 3000, "posix,self"), 1.0),
    Row("event-lat", Unit.LATENCY, perftest("ib_send_lat -e", 8, 10_000),
        baseline("eventfd", 10_000), 2.5),
    *(Row(f"{operation}-rate", Unit.RATE, perftest(f"ib_{operation}_bw", 8, 1_000_000),
          ucx("tag_bw", 8, 1_000_000), goal)
      for operation, goal in (("write", 1.0), ("read", 0.5), ("atomic", 0.5))),
    *(Row(f"{operation}-lat", Unit.LATENCY, perftest(f"ib_{operation}_lat", 8, 50_000),
          ucx("tag_lat", 8, 200_000), goal)
      for operation, goal in (("read", 2.5), ("atomic", 3.0))),
    *(Row(f"strict-{operation}", Unit.RATE,
          perftest(f"ib_{operation}_bw", 8, 1_000_000, "--strict --log quiet"),
          perftest(f"ib_{operation}_bw", 8, 1_000_000), 0.2)
      for operation in ("send", "write", "read", "atomic")),
    *(Row(f"ib-{name}", unit, perftest(command, size, count, "--link-layer infiniband"),
          perftest(command, size, count), goal)
      for name, unit, command, size, count, goal in (
          ("send-lat", Unit.LATENCY, "ib_send_lat", 8, 200_000, 1.1),
          ("send-rate", Unit.RATE, "ib_send_bw", 8, 1_000_000, 0.9),
          ("write-bw", Unit.BANDWIDTH, "ib_write_bw", MIB, 3000, 0.9))),
    Row("write-polled", Unit.LATENCY, own("patterns write-ping-pong"),
        ucx("tag_lat", 8, 200_000), 1.0),
    Row("late-write", Unit.LATENCY, own("patterns late-write"), None, 200),
    *(Row(name, Unit.LATENCY, own(f"patterns {pattern} 64"), own(f"patterns {pattern} 0"), 1.1)
      for name, pattern in (("idle-poll", "empty-poll"), ("idle-send-lat", "send-latency"))),
    *(Row(name, Unit.RATE, own(f"threads {mode} {count}"), own(f"threads {mode} 1"), goal)
      for name, mode, count, goal in (
          ("threads-own", "own", 2, 1.8), ("threads-td", "domains", 2, 1.8),
          ("threads-given", "given", 2, 1.8), ("threads-1qp", "shared", 2, 0.6),
          ("threads-8", "own", 8, 1.5))),
    *(Row(f"allreduce-{label}", Unit.LATENCY, allreduce(size, count, "rc_verbs,ud_verbs,self"),
          allreduce(size, count, "posix,cma,self"), 1.3)
      for label, size, count in (("8", 8, 100_000), ("1m", MIB, 500))),
    *(Row(name, unit, ucx(test, size, count, "rc_mlx5,ud_mlx5", "--mlx5"),
          ucx(test, size, count, "rc_verbs,ud_verbs", ""), goal)
      for name, unit, test, size, count, goal in (
          ("mlx5-lat", Unit.LATENCY, "tag_lat", 8, 5000, 3.0),
          ("mlx5-bw-1m", Unit.BANDWIDTH, "tag_bw", MIB, 2000, 0.8))),
]

# For a machine whose device is Soft-RoCE's rxe0: `make bench-guest` starts one.
SOFT_ROCE_ROWS = [
    Row(name, unit, perftest(command, size, count),
        perftest(f"{command} -d rxe0 -x 1", size, count, None), goal)
    for name, unit, command, size, count, goal in (
        ("rxe-send-lat", Unit.LATENCY, "ib_send_lat", 8, 2000, 1 / 3),
        ("rxe-write-bw", Unit.BANDWIDTH, "ib_write_bw", 64 << 10, 300, 3.0))
]

LINE = "{:<13} {:<26} {:>8}  {:<28} {:>8}  {:<5} {:>6}  {}"


def measure(row: Row, machine: Machine, rounds: int) -> dict[str, list[float]]:
    """Whoever went second goes first in the next round, so that drift favours neither."""
    turns = [("softhca", row.ours), *([("peer", row.peer)] if row.peer else [])]
    samples: dict[str, list[float]] = {side: [] for side, _ in turns}
    for done in range(rounds):
        if sys.stderr.isatty():
            print(f"{row.name}: round {done + 1} of {rounds}\r", end="", file=sys.stderr)
        for side, program in turns:
            samples[side].append(program.measure(machine, row.unit))
        turns.reverse()
    return samples


def describe(row: Row, samples: dict[str, list[float]]) -> str:
    ours = statistics.median(samples["softhca"])
    peer = statistics.median(samples["peer"]) if row.peer else 1
    goal = "{} {:.2f}, {}".format("<=" if row.unit is Unit.LATENCY else ">=", row.goal,
                                  "reached" if row.reaches_goal(ours / peer) else "missed")
    label, figure, ratio = ((row.peer.label, f"{peer:.3f}", f"{ours / peer:.2f}") if row.peer
                            else ("", "", ""))
    return LINE.format(row.name, row.ours.label, f"{ours:.3f}", label, figure, row.unit.value,
                       ratio, goal)


def parse_arguments() -> argparse.Namespace:
    names = [row.name for row in ROWS + SOFT_ROCE_ROWS]
    parser = argparse.ArgumentParser(description=__doc__, epilog="rows: " + " ".join(names))
    parser.add_argument("patterns", nargs="*", default=[row.name for row in ROWS], metavar="ROW",
                        help="a name or shell pattern (default: all but rxe-*)")
    arguments = parse_with_common_options(parser)
    for pattern in arguments.patterns:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no row matches '{pattern}'")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    rows = [row for row in ROWS + SOFT_ROCE_ROWS
            if any(fnmatch.fnmatch(row.name, pattern) for pattern in arguments.patterns)]
    results = {}
    print(LINE.format("row", "softhca", "", "peer", "", "unit", "ratio", "goal"), flush=True)
    with tempfile.TemporaryDirectory(prefix="softhca-bench-") as fabric:
        server_cpu, client_cpu = arguments.cpus
        machine = Machine(arguments.build.resolve(), Path(fabric), (server_cpu, client_cpu))
        for row in rows:
            try:
                results[row.name] = measure(row, machine, arguments.rounds)
                print(describe(row, results[row.name]), flush=True)
            except Failure as failure:
                print(f"{row.name}: {failure}", file=sys.stderr)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    return 0 if len(results) == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
