import pytest


@pytest.fixture
def watchpoints(fabric):
    log = fabric.run("races", "write_after_posting", options=["--strict", "--log=calls"]).stderr
    if "no hardware watchpoints" in log:
        pytest.skip("the kernel gives this user no hardware watchpoints")
