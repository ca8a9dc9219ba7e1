"""--mlx5: programs that give the card's firmware commands themselves."""
import pytest


def run(fabric, case, *options):
    return fabric.run("devx_cases", case, options=["--mlx5", *options])


@pytest.mark.parametrize("case, options", [
    ("own_receives", []),
    ("own_receives", ["--link-layer", "infiniband"]),
    ("cyclic_rmp", []),
    ("cyclic_rmp", ["--strict"]),
    ("cyclic_rmp", ["--zero-copy"]),
    ("events", []),
    ("queries_and_reset", []),
])
def test_case(fabric, case, options):
    assert run(fabric, case, *options).stderr == ""


@pytest.mark.parametrize("options", [[], ["--strict"]])
def test_a_key_with_pieces_of_one_size(fabric, options):
    assert "READ with wr_id 0x7 failed" in run(fabric, "fixed_size_key", *options).stderr


def test_a_refused_command_is_named_and_explained(fabric):
    expected = [
        ("CREATE_TIR", "does not have it"),
        ("0x7777", "does not have it"),
        ("QUERY_HCA_CAP", "it belongs in mlx5dv_devx_general_cmd"),
        ("CREATE_CQ", "its queue takes 512 bytes from offset 4032"),
        ("CREATE_CQ", "the context has no umem 0x999"),
        ("CREATE_QP", "the context has no PD"),
        ("CREATE_QP", "a DCI with streams is not modelled"),
        ("CREATE_MKEY", "it is longer than its pieces"),
        ("INIT2RTR_QP", "is in RTS"),
        ("2ERR_QP", "is not the object of the call"),
    ]
    lines = run(fabric, "refusals").stderr.splitlines()
    assert len(lines) == len(expected), lines
    for line, (name, reason) in zip(lines, expected):
        assert f"command {name} fails" in line and reason in line


def test_a_queue_whose_memory_is_unmapped_stands_still(fabric):
    assert run(fabric, "unmapped_queue").stderr.count("so the queue stands still") == 1
