"""The stand-in for /sys and /dev."""
import errno
import os
import re
import subprocess

import pytest

from puppet import Puppet

DEVICE = "/sys/class/infiniband/softhca0"

# Calls each libc function on a path, and prints the names of those that fail.
EVERY_CALL = """
import ctypes, sys
libc, path, at = ctypes.CDLL(None), sys.argv[1].encode(), -100
out, room = ctypes.create_string_buffer(4096), ctypes.c_size_t(4096)
status = {
    "open%": (path, 0), "__open%_2": (path, 0), "openat%": (at, path, 0),
    "__openat%_2": (at, path, 0), "stat%": (path, out), "lstat%": (path, out),
    "fstatat%": (at, path, out, 0), "__xstat%": (1, path, out), "__lxstat%": (1, path, out),
    "__fxstatat%": (1, at, path, out, 0), "statx": (at, path, 0, 0, out), "statfs%": (path, out),
    "access": (path, 0), "eaccess": (path, 0), "euidaccess": (path, 0), "chdir": (path,),
    "faccessat": (at, path, 0, 0), "scandir%": (path, out, None, None),
    "readlink": (path, out, room), "readlinkat": (at, path, out, room),
    "__readlink_chk": (path, out, room, room), "__readlinkat_chk": (at, path, out, room, room),
}
pointer = {
    "fopen%": (path, b"r"), "opendir": (path,), "realpath": (path, None),
    "__realpath_chk": (path, out, room), "canonicalize_file_name": (path,),
}
for pattern, arguments in {**status, **pointer}.items():
    for name in {pattern.replace("%", size) for size in ("", "64")}:
        function = libc[name]
        function.restype = ctypes.c_void_p if pattern in pointer else ctypes.c_int
        if function(*arguments) in (None, -1):
            print(name)
"""


def read(fabric, *paths, options=()):
    return fabric.run("cat", *paths, options=options).stdout.splitlines()


@pytest.mark.parametrize("path", [DEVICE, "//sys/class//infiniband_verbs/uverbs0", "/proc/self"])
def test_every_way_to_name_a_path(fabric, path):
    assert fabric.run("python3", "-c", EVERY_CALL, path).stdout == ""


def test_no_call_finds_a_device_that_is_absent(fabric):
    failed = fabric.run("python3", "-c", EVERY_CALL, "/sys/class/infiniband/softhca1").stdout
    assert len(failed.split()) == 40


def test_other_paths_are_left_alone(fabric):
    script = "umask 027; echo > made; stat -c %a made; rm made; ls /sys/kernel /dev/infinibandit"
    plain = fabric.spawn("sh", "-c", script).wait(check=False)
    preloaded = fabric.run("sh", "-c", script, check=False)
    assert preloaded.stdout.startswith("640\n")
    assert (preloaded.stdout, preloaded.stderr) == (plain.stdout, plain.stderr)
    assert not fabric.path.exists()


def test_sysfs_agrees_with_the_queries(fabric):
    report = fabric.run("ibv_devinfo", "-v").stdout
    guid, firmware = read(fabric, f"{DEVICE}/node_guid", f"{DEVICE}/fw_ver")
    assert re.search(rf"node_guid:\s+{guid}\n", report)
    assert re.search(rf"fw_ver:\s+{firmware}\n", report)
    for index in range(4):
        port = f"{DEVICE}/ports/1"
        gid, kind = read(fabric, f"{port}/gids/{index}", f"{port}/gid_attrs/types/{index}")
        if index % 2:
            assert kind == "RoCE v2"
        else:
            assert kind == "IB/RoCE v1"
            assert re.search(rf"GID\[ +{index}\]:\s+{gid}, RoCE v1", report)


def test_a_device_has_a_pci_address_and_a_real_interface(fabric):
    function = fabric.run("realpath", f"{DEVICE}/device").stdout.strip()
    assert re.fullmatch(r"/sys/devices/pci\w{4}:\w\w/\w{4}:\w\w:\w\w\.0", function)
    numa_node, interface = read(fabric, f"{function}/numa_node",
                                f"{DEVICE}/ports/1/gid_attrs/ndevs/3")
    assert numa_node == "-1"
    assert fabric.run("ls", f"{function}/net").stdout.split() == [interface]
    assert read(fabric, f"{function}/net/{interface}/ifindex")[0].isdigit()


@pytest.mark.parametrize("directory, ours", [("/sys/bus/pci/devices", "ffff:00:00.0"),
                                             ("/sys/class/pci_bus/", "ffff:00")])
def test_a_listing_has_our_function_beside_the_machines_own(fabric, directory, ours):
    real = os.listdir(directory) if os.path.isdir(directory) else []
    assert sorted(fabric.run("ls", directory).stdout.split()) == sorted([*real, ours])
    fabric.run("sh", "-ec", f"cd {directory}; for entry in *; do test -d $entry; done")


def test_a_function_describes_itself_as_linux_does(fabric):
    function = f"{DEVICE}/device"
    assert "PCI_SLOT_NAME=ffff:00:00.0" in read(fabric, f"{function}/uevent")
    assert read(fabric, f"{DEVICE}/uevent") == ["NAME=softhca0"]
    node = read(fabric, "/sys/class/infiniband_verbs/uverbs0/uevent")
    assert "DEVNAME=infiniband/uverbs0" in node
    mask = int(read(fabric, f"{function}/local_cpus")[0].replace(",", ""), 16)
    assert mask.bit_count() == os.sysconf("SC_NPROCESSORS_ONLN")
    assert all(mask >> cpu & 1 for cpu in os.sched_getaffinity(0))
    config = fabric.run("od", "-An", "-tx1", "-v", f"{function}/config").stdout.split()
    assert len(config) == 256
    assert read(fabric, f"{function}/device") == [f"0x{config[3]}{config[2]}"]


def test_the_port_has_every_counter_that_linux_has(fabric):
    assert set(fabric.run("ls", f"{DEVICE}/ports/1/counters").stdout.split()) == set("""
        symbol_error link_error_recovery link_downed port_rcv_errors port_rcv_remote_physical_errors
        port_rcv_switch_relay_errors port_xmit_discards port_xmit_constraint_errors
        port_rcv_constraint_errors local_link_integrity_errors excessive_buffer_overrun_errors
        VL15_dropped port_xmit_data port_rcv_data port_xmit_packets port_rcv_packets port_xmit_wait
        unicast_xmit_packets unicast_rcv_packets multicast_xmit_packets multicast_rcv_packets
        """.split())


# For each line of input, prints a counter as each way of reading it again finds it.
EVERY_READ = """
import ctypes, os, sys
libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(32)
libc.fopen.restype = ctypes.c_void_p
os.chdir(sys.argv[1])
name, directory = "port_xmit_packets", os.open(".", os.O_RDONLY)
fds = [os.open(f"{sys.argv[1]}/{name}", os.O_RDONLY) for _ in range(3)]
stream = ctypes.c_void_p(libc.fopen(name.encode(), b"r"))
for _ in sys.stdin:
    os.lseek(fds[0], 0, os.SEEK_SET)
    os.preadv(fds[2], [vector := bytearray(b" " * 32)], 0)
    libc.rewind(stream)
    libc.fread(text, 1, 31, stream)
    print(*map(int, [os.read(fds[0], 32), os.pread(fds[1], 32, 0), vector, text.value,
                     open(name).read(), os.read(os.open(name, os.O_RDONLY, dir_fd=directory), 32),
                     os.popen(f"cat {name}").read()]), flush=True)
"""


def test_a_counter_is_fresh_however_it_is_read(fabric):
    reader = fabric.start("python3", "-c", EVERY_READ, f"{DEVICE}/ports/1/counters",
                          stdin=subprocess.PIPE)
    puppet, seen = Puppet(fabric), []
    for turn in range(1, 4):
        assert puppet.do("atomic") == ["success"]
        reader.popen.stdin.write(b"\n")
        reader.popen.stdin.flush()
        reader.wait_for(lambda: reader.stdout.count("\n") == turn)
        seen.append(fabric.counters()["port_xmit_packets"])
        assert reader.stdout.splitlines()[-1].split() == [str(seen[-1])] * 7
    assert 0 < seen[0] < seen[1] < seen[2]


def test_counters_can_be_copied(fabric):
    assert Puppet(fabric).do("atomic") == ["success"]
    fabric.run("cp", "-r", f"{DEVICE}/ports/1/counters", "copy")
    copied = int((fabric.directory / "copy/port_xmit_packets").read_text())
    assert copied == fabric.counters()["port_xmit_packets"] > 0


def test_a_file_of_the_programs_with_a_counters_name_is_left_alone(fabric):
    assert fabric.run("sh", "-c", "echo mine >link_downed; cat link_downed").stdout == "mine\n"


def test_a_port_that_goes_down_is_counted_once(fabric):
    puppet = Puppet(fabric)
    fabric.softhca("fault", "port-down")
    assert puppet.do("event") == ["port error"]
    assert "PORT_DOWN" in fabric.run("ibv_devinfo").stdout
    assert read(fabric, f"{DEVICE}/ports/1/counters/link_downed") == ["1"]


def test_nodes_are_character_devices_that_can_be_written(fabric):
    for name in "uverbs0", "rdma_cm":
        fabric.run("test", "-c", f"/dev/infiniband/{name}", "-a", "-w", f"/dev/infiniband/{name}")


def test_a_view_that_was_removed_is_made_again(fabric):
    script = f"read a <{DEVICE}/node_desc; rm -r {fabric.path}; read b <{DEVICE}/node_desc; echo $b"
    assert fabric.run("sh", "-ec", script).stdout == "softhca0\n"


def test_processes_share_a_view_only_if_their_devices_are_the_same(fabric):
    racers = [(count, fabric.start("ls", "/sys/class/infiniband", options=["--devices", count]))
              for count in [1, 3] * 4]
    for count, racer in racers:
        assert racer.wait().stdout.split() == [f"softhca{index}" for index in range(count)]
    assert len(list(fabric.path.glob("view-*"))) == 2


@pytest.mark.unsanitized
def test_a_null_path_reaches_the_kernel(fabric):
    """Rust's standard library finds out in this way whether there is a statx."""
    probe = ("import ctypes; libc = ctypes.CDLL(None, use_errno=True);"
             "print(libc.statx(0, None, 0, 0xfff, None), ctypes.get_errno())")
    assert fabric.run("python3", "-c", probe).stdout == f"-1 {errno.EFAULT}\n"
