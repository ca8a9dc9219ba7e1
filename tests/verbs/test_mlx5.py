"""--mlx5: programs that write the card's entries and read its completions themselves."""
import json
import os
import pathlib
import re

import pytest

from processes import IS_ROOT, free_port, wait_until


def run(fabric, case, *options):
    return fabric.run("mlx5_cases", case, options=["--mlx5", *options])


def test_the_device_is_a_connectx_5(fabric):
    assert run(fabric, "identity").stdout == (
        "mlx5_0 0x2c9 4119, 30 SGEs, supported 1, query Success, features 0\n")
    ids = [f"/sys/class/infiniband/mlx5_0/device/{name}" for name in ("vendor", "device")]
    assert fabric.run("cat", *ids, options=["--mlx5"]).stdout == "0x15b3\n0x1017\n"


def test_the_tools_call_it_by_that_name(fabric):
    fabric.start("ibv_rc_pingpong", "-g", "0", "-p", free_port(), options=["--mlx5"])
    wait_until(lambda: '"device": "mlx5_0"' in fabric.softhca("ps", "--json").stdout, "its QP")
    assert list(json.loads(fabric.softhca("counters", "--json").stdout)) == ["mlx5_0"]


def test_without_the_option_it_is_not(fabric):
    assert fabric.run("mlx5_cases", "identity").stdout == (
        "softhca0 0x25348 1, 32 SGEs, supported 0, query Operation not supported, features 0\n")
    fabric.run("mlx5_cases", "without_the_option")


def test_a_program_that_loads_libmlx5_by_name(fabric):
    script = ("import ctypes; verbs = ctypes.CDLL('libibverbs.so.1');"
              "verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p);"
              "device = ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]);"
              "print(ctypes.CDLL('libmlx5.so.1').mlx5dv_is_supported(device) & 0xff)")
    assert fabric.run("python3", "-c", script, options=["--mlx5"]).stdout == "1\n"


def test_another_profile_is_refused(fabric):
    refused = fabric.run("true", options=["--mlx5", "--profile", "e810"], check=False)
    assert refused.returncode and "cannot go with another --profile" in refused.stderr


@pytest.mark.parametrize("case", [
    "refusals", "messages", "one_sided", "never_signaled", "datagrams", "shared_receives",
    "portable_verbs", "created_by_mlx5dv", "events", "flush_and_reset"])
def test_case(fabric, case):
    assert run(fabric, case).stderr == ""


@pytest.mark.parametrize("case", ["messages", "datagrams"])
def test_on_infiniband(fabric, case):
    assert run(fabric, case, "--link-layer", "infiniband").stderr == ""


@pytest.mark.parametrize("case", ["messages", "one_sided", "shared_receives", "portable_verbs"])
def test_strict_mode_finds_nothing_in_a_correct_program(fabric, case):
    assert run(fabric, case, "--strict").stderr == ""


def test_entries_are_counted_and_sent_again_after_a_loss(fabric):
    run(fabric, "messages", "--fault", "drop,every=40")
    counters = fabric.counters()
    assert counters["sent_messages"] == counters["received_messages"] == 100
    assert counters["injected_faults"] > 0


def test_failures_have_the_syndromes_of_a_card(fabric):
    failed = run(fabric, "wrong_key")
    assert failed.stdout == "0x13\n" and "names no region" in failed.stderr
    assert run(fabric, "wrong_key", "--fault", "error=loc_prot_err").stdout == "0x4\n"


@pytest.mark.parametrize("options", [[], ["--link", "ring"], ["--zero-copy"], ["--strict"]])
def test_indirect_keys(fabric, options):
    assert "READ with wr_id 0x7 failed" in run(fabric, "indirect_keys", *options).stderr


@pytest.mark.parametrize("program, case", [("mlx5_cases", "changed_piece"),
                                           ("dc_cases", "changed_source")])
def test_strict_mode_follows_indirect_keys_and_dc(fabric, program, case):
    found = fabric.run(program, case, options=["--mlx5", "--strict"], check=False).stderr
    assert "the buffer of SEND" in found and "changed before its completion" in found


def test_a_rule_fails_the_change_of_a_key(fabric):
    process = fabric.run("mlx5_cases", "changed_piece", check=False,
                         options=["--mlx5", "--fault", "error=mw_bind_err"])
    assert re.search("local operation .* a fault rule said so", process.stderr)


def test_allocation_types(fabric):
    pool = pathlib.Path("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages")
    free = int(pool.read_text()) if pool.exists() else 0
    usual = os.sysconf("SC_PAGE_SIZE") // 1024

    def page_size(kind):
        process = fabric.run("mlx5_cases", "page_size", options=["--mlx5"], check=False,
                             env={"MLX_QP_ALLOC_TYPE": kind})
        assert bool(process.returncode) == (f"MLX_QP_ALLOC_TYPE is {kind}" in process.stderr)
        return int(process.stdout or 0)

    assert (page_size("ANON"), page_size("PREFER_CONTIG"), page_size("CONTIG")) == (usual, usual, 0)
    # Two QPs need eight, and with fewer it depends on who gets them.
    if not 0 < free < 8:
        assert page_size("prefer_huge") == (2048 if free else usual)
        assert page_size("HUGE") == (2048 if free else 0)


def test_an_overrun_is_explained(fabric):
    assert "that you have read to its dbrec" in run(fabric, "overrun").stderr


def test_a_malformed_entry_is_explained_by_its_field(fabric):
    expected = [
        "ctrl.wqe_index is 4, and the queue has reached block 0",
        "ctrl.qpn is 0x",
        "ctrl.opcode is 0x7f, which softhca does not have",
        "ctrl.opmod is 0x1",
        "ctrl.ds is 1, and the segments before the data take 2",
        "ctrl.ds is 9 units of 16 bytes, and dbrec[MLX5_SND_DBR] covers only 64 bytes",
        "an inline byte_count is 20, and ctrl.ds leaves room for 12",
        "byte_count of data segment 0 has MLX5_INLINE_SEG",
        "byte_count of data segment 0 is 0",
        "dbrec[MLX5_SND_DBR] is 1000 blocks ahead, and the queue has 32",
        "ctrl.opcode is 0x8, which is not for this type of QP",
        "av.grh_gid_fl names GID index 203, which is unused",
        "av.dqp_dct lacks MLX5_EXTENDED_UD_AV",
    ]
    lines = run(fabric, "malformed").stderr.splitlines()
    assert len(lines) == len(expected), lines
    for line, explanation in zip(lines, expected):
        assert "the send entry at block 0 failed" in line and explanation in line


def test_each_bit_of_an_entry_in_turn_is_wrong(fabric):
    assert "ctrl.opmod" in run(fabric, "flipped_bits").stderr


@pytest.mark.parametrize("options, as_user, lead", [
    (["--mlx5"], True, 0), ([], False, 0),
    pytest.param(["--mlx5"], False, 10, marks=pytest.mark.skipif(not IS_ROOT, reason="needs root")),
])
def test_the_watcher_outweighs_the_program_where_linux_allows(fabric, options, as_user, lead):
    port = free_port()
    server = fabric.start("prlimit", "--nice=0", "nice", "-n", 12, "ibv_rc_pingpong", "-g", 0,
                          "-p", port, options=options, as_user=as_user)
    server.wait_for_listener(port)
    levels = {(task / "comm").read_text().strip(): os.getpriority(os.PRIO_PROCESS, int(task.name))
              for task in pathlib.Path(f"/proc/{server.pid}/task").iterdir()}
    program = min(os.nice(0) + 12, 19)
    assert levels == {"ibv_rc_pingpong": program, "softhca": program - lead}


def test_an_idle_program_uses_little_cpu(fabric):
    assert float(run(fabric, "idle").stdout) < 0.01


@pytest.mark.parametrize("case, options", [
    ("by_hand", []),
    ("by_hand", ["--link-layer", "infiniband"]),
    ("by_hand", ["--fault", "drop,nth=1", "--fault", "duplicate,every=3"]),
    ("by_hand", ["--link", "ring"]),
    ("by_hand", ["--strict"]),
    ("flush", []),
    ("flush", ["--strict"]),
])
def test_dynamic_connections(fabric, case, options):
    assert fabric.run("dc_cases", case, options=["--mlx5", *options]).stderr == ""


def test_a_rule_fails_a_request_of_an_initiator(fabric):
    process = fabric.run("dc_cases", "last_byte",
                         options=["--mlx5", "--fault", "error=rem_access_err"])
    assert process.stdout == "0, remote access error\n" and "for DCT" in process.stderr


def test_a_schedule_tears_a_write_of_an_initiator(fabric):
    file, trace = fabric.directory / "file", fabric.directory / "file.trace"
    file.touch()
    trace.touch()
    trace.chmod(0o666)
    options = ["--mlx5", "--replay", file]
    assert fabric.run("dc_cases", "last_byte", options=options).stdout == "1, success\n"
    file.write_text("wait 300ms\n" + re.search(r"torn-write \S+ qp\d+ 0", trace.read_text())[0])
    assert fabric.run("dc_cases", "last_byte", options=options).stdout == "0, success\n"


def test_a_target_keeps_the_receive_of_a_broken_message(fabric):
    lines = fabric.run("dc_cases", "broken_message", options=["--mlx5"]).stderr.splitlines()
    assert len(lines) == 1 and "local protection error" in lines[0]


def test_an_initiator_explains_its_failures(fabric):
    expected = ["its DC key is not the DCT's access key", "names no region", "it names no DCT",
                "no DCT in RTR answers"]
    lines = fabric.run("dc_cases", "failures", options=["--mlx5"]).stderr.splitlines()
    assert len(lines) == len(expected), lines
    assert all(explanation in line for line, explanation in zip(lines, expected)), lines


@pytest.mark.unsanitized
@pytest.mark.parametrize("program", ["ib_send_bw", "ib_write_lat", "ib_read_bw", "ib_atomic_bw"])
def test_perftest_on_dc(fabric, program):
    fabric.pair([program, "-c", "DC", "-F", "-n", "300", "-p", "{port}"], options=["--mlx5"])
    assert fabric.counters()["sent_messages"] >= 300
