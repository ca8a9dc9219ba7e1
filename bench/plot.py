#!/usr/bin/python3
"""bench/plot.py FILE.svg <SIZES.json: draws what `softhca bench --json` has printed."""
import json
import sys

from matplotlib import pyplot  # type: ignore[import]

SIZE_LABELS = {1: "1 B", 64: "64 B", 1 << 12: "4 KiB", 1 << 16: "64 KiB", 1 << 22: "4 MiB"}


def main(path: str) -> None:
    results = json.load(sys.stdin)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "softhca"})
    figure, (latency, bandwidth) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for name in dict.fromkeys(row["operation"] for row in results):
        rows = [row for row in results if row["operation"] == name]
        sizes = [row["bytes"] for row in rows]
        style = "--" if rows[0]["machine_limit"] else ".-"
        latency.plot(sizes, [row["latency_us"]["median"] for row in rows], style, label=name)
        bandwidth.plot(sizes, [row["bytes_per_second"] / 1e9 for row in rows], style)
    latency.set(title="Median latency (µs)", yscale="log")
    bandwidth.set(title="Bandwidth (GB/s)", yscale="log")
    for axes in latency, bandwidth:
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(SIZE_LABELS), list(SIZE_LABELS.values()))
        axes.grid(alpha=0.3)
    latency.legend()
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
