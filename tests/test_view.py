"""The stand-in for /sys and /dev."""
import errno
import re

import pytest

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
    script = "umask 027; echo > made; stat -c %a made; rm made; ls /sys/class /dev/infinibandit"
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


def test_nodes_are_character_devices_that_can_be_written(fabric):
    for name in "uverbs0", "rdma_cm":
        fabric.run("test", "-c", f"/dev/infiniband/{name}", "-a", "-w", f"/dev/infiniband/{name}")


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
