"""A lack of descriptors, memory or space gives an errno, and the adapter works once it is over."""
import pytest

from processes import IS_ROOT, USER

pytestmark = pytest.mark.unsanitized

MIB = 1024  # amounts of memory and space are in KiB

# From none at all to enough.
AMOUNTS = {
    "descriptors": [*range(24), 64],
    "allocations": range(500),
    "one-allocation": range(500),
    "address-space": [0, 64, 256, *range(MIB, 320 * MIB, 16 * MIB), 1024 * MIB],
    "file-size": [0, 1, 64, 65, 128, MIB, 1024 * MIB],
}
SPACE = [0, 4, 8, 12, 16, 128, 3 * MIB]


def check_shortage(fabric, kind, amounts, options=()):
    failures = fabric.run("shortage", kind, *amounts, options=options).stdout.splitlines()
    assert failures[0].startswith("ibv_")
    assert failures[-1] == ("unreached" if "allocation" in kind else "nothing")
    return failures


@pytest.mark.parametrize("kind", AMOUNTS)
def test_shortage(fabric, kind):
    check_shortage(fabric, kind, AMOUNTS[kind])


@pytest.mark.parametrize("kind", ["descriptors", "allocations", "file-size"])
def test_shortage_on_the_network(cluster, kind):
    check_shortage(cluster.a, kind, AMOUNTS[kind], options=["--link=udp"])


def test_a_lack_of_memory_under_options(fabric):
    check_shortage(fabric, "allocations", AMOUNTS["allocations"], ["--zero-copy", "--strict"])


@pytest.mark.parametrize("network", [False, True], ids=["local", "network"])
def test_a_full_file_system(cluster, network):
    """The machine has a mount namespace of its own."""
    machine = cluster.a
    machine.path.mkdir()
    try:
        machine.host.configure(f"mount -t tmpfs -o size=4m,mode=700,uid={USER if IS_ROOT else 0} "
                               f"tmpfs {machine.path}")
    except RuntimeError as error:
        pytest.skip(f"cannot mount a tmpfs: {error}")
    if not network:
        del machine.environment["SOFTHCA_NET"]
    assert "read_sysfs" in check_shortage(machine, "space", SPACE)


def test_a_capture_ends_at_the_file_size_limit(fabric):
    """The limit must leave room for shared memory, so the capture starts out nearly as large."""
    limit = 1 << 30
    fabric.run("true", options=["--pcap=all.pcap"])
    with open(fabric.directory / "all.pcap", "r+b") as capture:
        capture.truncate(limit)
    process = fabric.run("prlimit", f"--fsize={limit}", "env", "SOFTHCA_PCAP=all.pcap", "shortage")
    assert "the capture ends here" in process.stderr


def test_zero_copy_falls_back_under_a_file_size_limit(make_fabric):
    process = make_fabric("zero-copy").run("prlimit", f"--fsize={1 << 30}", "shortage",
                                           options=["--log=calls"])
    assert "no zero copy: it needs a sparse file" in process.stderr
