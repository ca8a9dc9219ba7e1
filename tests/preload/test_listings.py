"""Finding the devices in /sys and /dev without knowing their paths, and without libc."""
import os
import re
import signal
import urllib.request

import pytest

from processes import free_port, wait_until
from puppet import Puppet

OURS = {"/dev": ["infiniband"], "/sys/class": ["infiniband", "infiniband_verbs"],
        "/sys/class/misc": ["rdma_cm"]}

LIBC = """
import ctypes, os, sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
libc = ctypes.CDLL(None)
"""

# Prints a line for each way to list the directory.
EVERY_LISTING = LIBC + """
path = sys.argv[1]
print(*os.listdir(path))
fd = os.open(path, os.O_RDONLY)
for _ in range(2):  # the second follows a rewinddir()
    print(*os.listdir(fd))
for scandir in libc.scandir, libc.scandir64:
    entries = POINTER(c_void_p)()
    count = scandir(path.encode(), ctypes.byref(entries), None, libc.alphasort)
    names = [ctypes.string_at(entry + 19).decode() for entry in entries[:count]]
    assert names == sorted(names)
    print(*set(names) - {".", ".."})
"""

GLOB = LIBC + """
class Found(ctypes.Structure):
    _fields_ = [("count", c_size_t), ("paths", POINTER(c_char_p)), ("rest", c_size_t * 7)]
for pattern in sys.argv[1:]:
    libc.glob(pattern.encode(), 0, None, ctypes.byref(found := Found()))
    print(*(path.decode() for path in found.paths[:found.count]))
"""

NFTW = LIBC + """
@ctypes.CFUNCTYPE(c_int, c_char_p, c_void_p, c_int, POINTER(c_int))
def visit(path, status, kind, place):
    print(place[1], path.decode(), path[place[0]:].decode())
    return 0
sys.exit(libc.nftw(sys.argv[1].encode(), visit, 8, int(sys.argv[2])))
"""
FTW_PHYS, FTW_DEPTH = 1, 8


@pytest.mark.parametrize("directory", OURS)
def test_every_listing_has_our_entries_once(fabric, directory):
    listings = fabric.run("python3", "-c", EVERY_LISTING, directory).stdout.splitlines()
    expected = sorted({*os.listdir(directory), *OURS[directory]})
    assert [sorted(line.split()) for line in listings] == [expected] * 5


def test_relative_and_roundabout_paths(fabric):
    script = """ln -s /sys/class link; cat link/infiniband/softhca0/node_desc
        cd /sys; cat class/infiniband/softhca0/node_desc ./bus/../class/infiniband/*/node_desc
        cd class; cat infiniband_verbs/uverbs0/ibdev; realpath infiniband/softhca0/device
        cd /dev; exec 3<>infiniband/rdma_cm; readlink /proc/$$/fd/3 | cut -c1-6
        cd; mkdir infiniband; ls infiniband"""
    assert fabric.run("sh", "-ec", script).stdout.split() == [
        *["softhca0"] * 4, "/sys/devices/pciffff:00/ffff:00:00.0", "socket"]


def test_find_gets_through(fabric):
    found = fabric.run("find", "/sys/class", "/sys/devices", "-name", "softhca*", "-o", "!",
                       "-readable", "-prune", "-false")
    assert found.stdout.split() == ["/sys/class/infiniband/softhca0"]


def test_glob(fabric):
    found = fabric.run("python3", "-c", GLOB, "/sys/class/infini*/soft*/ports/*/state",
                       "/dev/inf*/u*", "/etc/pass[w]d", "/dev/infiniband/none*",
                       options=["--devices", 2])
    assert [line.split() for line in found.stdout.splitlines()] == [
        [f"/sys/class/infiniband/softhca{index}/ports/1/state" for index in range(2)],
        ["/dev/infiniband/uverbs0", "/dev/infiniband/uverbs1"], ["/etc/passwd"], []]


@pytest.mark.parametrize("start, flags", [
    ("/sys/class", FTW_PHYS), ("/sys/class", FTW_PHYS | FTW_DEPTH),
    ("/sys/class/infiniband/softhca0/ports", FTW_PHYS)])
def test_nftw_sees_what_find_does(fabric, start, flags):
    walked = fabric.run("python3", "-c", NFTW, start, flags).stdout.splitlines()
    found = fabric.run("find", start, *["-depth"] * bool(flags & FTW_DEPTH),
                       "-printf", "%d %p %f\n").stdout.splitlines()
    assert sorted(walked) == sorted(found) and any("softhca0" in line for line in walked)
    assert (walked[0].startswith("0 ")) != bool(flags & FTW_DEPTH)


def test_hwloc_finds_the_device_on_its_pci_function(fabric):
    topology = fabric.run("lstopo-no-graphics", "--of", "console").stdout
    assert re.search(r'PCI ffff:00:00.0 .*\n +OpenFabrics "softhca0"', topology)


def test_sysfs_keeps_plain_files_up_to_date(fabric):
    """The test's own process has no library, and so reads them as a Go program would."""
    port = fabric.directory / "sys/class/infiniband/softhca0/ports/1"
    fabric.spawn("softhca", "sysfs", "--interval", 0.1, "sys", "sh", "-c",
                 "echo up; sleep 999").wait_for_output("up")
    assert (port / "state").read_text() == "4: ACTIVE\n"
    assert (fabric.directory / "sys/class/net/lo/mtu").exists()
    assert Puppet(fabric).do("atomic") == ["success"]
    wait_until(lambda: 0 < fabric.counters()["port_xmit_packets"] ==
               int((port / "counters/port_xmit_packets").read_text()), "the counter")
    fabric.softhca("fault", "port-down")
    wait_until(lambda: (port / "state").read_text() == "1: DOWN\n", "the state")
    fabric.softhca("fault", "device-removal")
    wait_until(lambda: not list(fabric.directory.glob("sys/class/infiniband/*")), "the removal")


@pytest.mark.slow
def test_node_exporter_reads_live_counters(fabric):
    port = free_port()
    exporter = fabric.spawn(
        "softhca", "sysfs", "--interval", 0.1, "sys", "prometheus-node-exporter",
        "--path.sysfs=sys", f"--web.listen-address=127.0.0.1:{port}",
        "--collector.disable-defaults", "--collector.infiniband", "--collector.netclass")
    exporter.wait_for_listener(port)

    def metric(name):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as page:
            found = re.search(rf"^node_{name}.*}} (\S+)$", page.read().decode(), re.MULTILINE)
        return found and float(found[1])

    assert metric("infiniband_state_id") == 4
    assert metric('network_mtu_bytes{device="lo"')  # the rest of /sys is there too
    assert Puppet(fabric).do("atomic") == ["success"]
    wait_until(lambda: 0 < fabric.counters()["port_xmit_packets"] ==
               metric("infiniband_port_packets_transmitted_total"), "the counter")


def test_sysfs_takes_only_a_directory_of_its_own(fabric):
    fabric.spawn("sh", "-c", "mkdir mine; echo kept >mine/class").wait()
    refused = fabric.softhca("sysfs", "mine", "true", check=False)
    assert refused.returncode == 1 and "new, empty or made by" in refused.stderr
    assert os.listdir(fabric.directory / "mine") == ["class"]

    keeper = fabric.spawn("softhca", "sysfs", "--devices", 2, "sys", "sh", "-c",
                          "echo up; sleep 999")
    keeper.wait_for_output("up")
    assert "another 'softhca sysfs'" in fabric.softhca("sysfs", "sys", check=False).stderr
    keeper.send_signal(signal.SIGTERM)  # the process that keeps the directory must end with it
    wait_until(lambda: not fabric.softhca("sysfs", "sys", "true", check=False).returncode,
               "its end")
    assert os.listdir(fabric.directory / "sys/class/infiniband") == ["softhca0"]
