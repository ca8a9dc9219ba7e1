"""The library as a stand-in for libibverbs, under clients that are built and behave in odd ways."""
import errno
import re
import subprocess

import pytest

from symbols import defined_symbols, public_symbols

WRITE_SIZE = 100000  # of each transfer in programs/loopback.h

HELPERS = """
import ctypes
verbs = ctypes.CDLL("libibverbs.so.1")
for name, end in ("node_type", 9), ("port_state", 7), ("event_type", 20), ("wc_status", 25):
    function = verbs[f"ibv_{name}_str"]
    function.restype = ctypes.c_char_p
    print([function(value) for value in range(-2, end)])
for rate in range(-1, 25):
    mbps, multiple = verbs.ibv_rate_to_mbps(rate), verbs.ibv_rate_to_mult(rate)
    print(mbps, multiple, verbs.mbps_to_ibv_rate(mbps), verbs.mult_to_ibv_rate(multiple))
"""

VENDOR_CALLS = """
import ctypes
verbs, pointer = ctypes.CDLL("libibverbs.so.1"), ctypes.c_void_p
verbs.ibv_get_device_list.restype = ctypes.POINTER(pointer)
verbs.ibv_open_device.restype = pointer
device = pointer(verbs.ibv_get_device_list(None)[0])
context, out = pointer(verbs.ibv_open_device(device)), ctypes.create_string_buffer(4096)
mlx5, efa = ctypes.CDLL("libmlx5.so.1"), ctypes.CDLL("libefa.so.1")
print(mlx5.mlx5dv_is_supported(device) & 0xff, mlx5.mlx5dv_query_device(context, out),
      efa.efadv_query_device(context, out, len(out)))
"""


@pytest.fixture(scope="module")
def stock_library():
    return subprocess.check_output(["cc", "-print-file-name=libibverbs.so.1"], text=True).strip()


def test_every_public_symbol_is_exported_at_its_version(build, stock_library):
    stock = public_symbols(stock_library)
    assert "ibv_reg_mr@IBVERBS_1.1" in stock
    assert stock - public_symbols(build.library) == set()


@pytest.mark.unsanitized
def test_library_needs_and_exports_nothing_else(fabric):
    needed = subprocess.check_output(["ldd", fabric.build.library], text=True)
    libraries = {words[0]: words[2] for words in map(str.split, needed.splitlines())
                 if words[1] == "=>"}
    assert list(libraries) == ["libc.so.6"]
    of_libc = {symbol.split("@")[0] for symbol in defined_symbols(libraries["libc.so.6"])}
    others = defined_symbols(fabric.build.library) - of_libc
    foreign = {symbol for symbol in others if not re.search("ibv_|@MLX5_|@GLIBC_", symbol)}
    assert foreign == {"__asan_default_options", "__tsan_default_suppressions"}


def test_names_and_rates_are_the_stock_ones(fabric):
    stock = fabric.spawn("python3", "-c", HELPERS).wait().stdout
    assert "remote access error" in stock
    assert fabric.run("python3", "-c", HELPERS).stdout == stock


@pytest.mark.parametrize("name", ["libibverbs.so", "libibverbs.so.1", "{path}"])
def test_dlopen_and_dlvsym(fabric, stock_library, name):
    fabric.run("dlopen_client", name.format(path=stock_library))
    assert fabric.counters()["sent_bytes"] == WRITE_SIZE


@pytest.mark.unsanitized
def test_dlopen_keeps_the_callers_runpath(fabric):
    fabric.run("dlopen_client", "libibverbs.so.1", "libplugin.so")


@pytest.mark.parametrize("program", ["fork_client", "fork_client_asan"])
def test_fork_with_live_regions(fabric, program):
    """The second is built with ASan, and looks for leaks too."""
    assert "Sanitizer" not in fabric.run(program).stderr
    assert fabric.counters()["sent_bytes"] == 8 * WRITE_SIZE


def test_fork_as_the_adapter_starts_under_asan(fabric):
    fabric.run("fork_client_asan", 300)
    assert fabric.counters()["sent_bytes"] == 300 * WRITE_SIZE


@pytest.mark.parametrize("case", [
    "registration",
    "registration-on-old-kernel",
    "close-with-live-region",
    "async-descriptor",
    "verb-left-to-stock-library",
    "newer-verbs",
    "truncated-dmabuf",
    "refusals",
])
def test_device_case(fabric, case):
    fabric.run("device_cases", case)


def test_vendor_libraries_see_a_foreign_device(fabric):
    answers = fabric.run("python3", "-c", VENDOR_CALLS).stdout.split()
    assert list(map(int, answers)) == [False, errno.EOPNOTSUPP, errno.EOPNOTSUPP]


def test_a_context_alone_joins_no_fabric(fabric):
    fabric.run("device_cases", "refusals")
    assert not fabric.path.exists()
