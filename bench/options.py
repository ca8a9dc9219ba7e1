"""The options that every benchmark takes."""
import argparse
import os
from pathlib import Path


def parse_with_common_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--rounds", type=int, default=9, help="of each program (default: 9)")
    parser.add_argument("--cpus", type=int, nargs=2, default=sorted(os.sched_getaffinity(0))[:2],
                        metavar="CPU", help="for server and client (default: the first two)")
    parser.add_argument("--build", type=Path, default=Path(__file__).parent.parent / "build",
                        help="the build directory")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample there")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if len(arguments.cpus) < 2:
        parser.error("two CPUs are needed")
    return arguments
