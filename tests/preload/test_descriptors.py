"""A program may close or replace any descriptor, and the library touches no file of its own."""
import pytest

CLOSINGS = ["close", "close_range", "closefrom"]


@pytest.mark.parametrize("when", ["before", "after", "daemon"])
@pytest.mark.parametrize("call", [*CLOSINGS, "dup2", "dup3", "syscall"])
def test_files_on_freed_numbers_stay_untouched(fabric, call, when):
    for trap in "file", "socket":
        fabric.run("close_everything", call, when, trap)


@pytest.mark.parametrize("options", [
    ["--zero-copy"], ["--strict"], ["--pcap=all.pcap", "--log=packets"]], ids=lambda o: o[0])
def test_the_descriptors_of_options_are_spared_too(fabric, options):
    fabric.run("close_everything", "closefrom", "after", "file", options=options)


def test_the_sockets_of_the_network_are_spared_too(cluster):
    cluster.a.run("close_everything", "closefrom", "after", "socket", options=["--link=udp"])
    assert cluster.a.received_from_network()


@pytest.mark.parametrize("call", CLOSINGS)
def test_peers_may_arrive_during_the_closing(fabric, call):
    fabric.run("close_everything", call, "meanwhile", "file")


OPENS_A_DEVICE = """
import ctypes, os, subprocess
libc, verbs, pointer = ctypes.CDLL(None), ctypes.CDLL("libibverbs.so.1"), ctypes.c_void_p
verbs.ibv_get_device_list.restype = ctypes.POINTER(pointer)
verbs.ibv_open_device.restype = pointer
before = os.listdir("/proc/self/fd")
context = pointer(verbs.ibv_open_device(pointer(verbs.ibv_get_device_list(None)[0])))
def new_file():
    return os.open("file", os.O_WRONLY | os.O_CREAT)
"""


@pytest.mark.parametrize("change, is_followed", [
    ("os.dup2(new_file(), 2)", True),
    ("libc.freopen(b'file', b'w', pointer.in_dll(libc, 'stderr'))", True),
    ("os.close(2); assert new_file() == 2", False),
    ("libc.fclose(pointer.in_dll(libc, 'stderr')); assert new_file() == 2", False),
], ids=["dup2", "freopen", "close", "fclose"])
def test_the_log_follows_standard_error_and_not_its_number(fabric, change, is_followed):
    script = f"{OPENS_A_DEVICE}{change}\nverbs.ibv_close_device(context)"
    fabric.run("python3", "-c", script, options=["--log=calls"])
    logged = (fabric.directory / "file").read_text()
    assert "ibv_close_device" in logged if is_followed else logged == ""


def test_what_a_vforked_child_closes_is_not_the_parents(fabric):
    script = OPENS_A_DEVICE + """
subprocess.run("true", stderr=subprocess.DEVNULL, close_fds=True)
verbs.ibv_close_device(context)
assert os.listdir("/proc/self/fd") == before"""
    assert "ibv_close_device" in fabric.run("python3", "-c", script, options=["--log=calls"]).stderr
