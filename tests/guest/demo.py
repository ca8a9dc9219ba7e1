"""`make demo-guest`: two guests with Debian's stock kernel, cabled through two `softhca pci`."""
import contextlib
import shutil
import sys

from fabrics import Build, Fabric, make_user_directory
from guests import MODELS, cabled_pair, rping, tcp_pair, wait_all


def show(command, output):
    print(f"\n$ {command}\n{output}", end="", flush=True)


def demonstrate(fabric, model):
    a, b = cabled_pair(fabric, model)
    print(f"Booting two emulated guests, and loading {', '.join(a.modules)}...", flush=True)
    wait_all([a.start_drivers(), b.start_drivers()])
    for command in ("lspci -d 15b3:", f"dmesg | grep {b.family}", "ibv_devinfo",
                    f"ping -c 3 {a.address}"):
        show(command, b.run(command))
    for command in (f"ibv_rc_pingpong -g {a.gid_index(2)}", "ib_write_bw -F -n 200"):
        show(f"{command} {a.address}", tcp_pair(a, b, command)[1])
    show(f"rping -c -V -a {a.address}", f"{rping(a, b).count('ping data')} pings verified\n")


if __name__ == "__main__":
    if sys.argv[1] not in MODELS:
        sys.exit(f"MODEL is {sys.argv[1]!r}: expected {' or '.join(MODELS)}")
    directory = make_user_directory()
    try:
        with contextlib.closing(Fabric(Build(directory))) as private:
            demonstrate(private, sys.argv[1])
    finally:
        shutil.rmtree(directory)
