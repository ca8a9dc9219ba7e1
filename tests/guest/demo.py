"""`make demo-guest`: two guests with Debian's stock kernel, cabled through two `softhca pci`."""
import contextlib
import shutil

from fabrics import Build, Fabric, make_user_directory
from guests import cabled_pair, rping, tcp_pair, wait_all


def show(command, output):
    print(f"\n$ {command}\n{output}", end="", flush=True)


def demonstrate(fabric):
    print("Booting two emulated guests, and loading mlx4_core, mlx4_en and mlx4_ib...", flush=True)
    a, b = cabled_pair(fabric)
    wait_all([a.start_drivers(), b.start_drivers()])
    for command in "lspci -d 15b3:", "dmesg | grep mlx4", "ibv_devinfo", f"ping -c 3 {a.address}":
        show(command, b.run(command))
    for command in (f"ibv_rc_pingpong -g {a.gid_index(2)}", "ib_write_bw -F -n 200"):
        show(f"{command} {a.address}", tcp_pair(a, b, command)[1])
    show(f"rping -c -V -a {a.address}", f"{rping(a, b).count('ping data')} pings verified\n")


if __name__ == "__main__":
    directory = make_user_directory()
    try:
        with contextlib.closing(Fabric(Build(directory))) as private:
            demonstrate(private)
    finally:
        shutil.rmtree(directory)
