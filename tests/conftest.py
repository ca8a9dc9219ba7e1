"""Fixtures for the tests of whole programs. BUILD names the build directory (default: build)."""
import contextlib
import os
import shutil

import pytest

from fabrics import MODES, Build, Fabric, make_user_directory
from machines import Cluster
from network import Unavailable

LEFT_OUT = "thorough: runs without QUICK=1"

# With FORBID_SKIPS=1, as in CI, a skip for any other reason is a failure.
ALLOWED_SKIPS = [
    "needs a library built without sanitizers",  # the plain stage runs these tests
    "the machine has no huge pages reserved",  # a test must not change the machine's settings
    "the kernel gives this user no hardware watchpoints",  # as above
    "needs root",  # to change the user, or to take a real-time priority
    "needs micromamba, to install from conda-forge",  # Debian has no package of it
    LEFT_OUT,
]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests marked thorough")


def pytest_collection_modifyitems(config, items):
    """Skips and does not deselect, so that the report says what was left out."""
    for item in items:
        if config.getoption("quick") and item.get_closest_marker("thorough"):
            item.add_marker(pytest.mark.skip(LEFT_OUT))


def fail_forbidden_skip(report):
    if report.skipped and os.environ.get("FORBID_SKIPS") == "1":
        reason = getattr(report, "wasxfail", None)
        if reason is None:
            reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in ALLOWED_SKIPS:
            vars(report).pop("wasxfail", None)
            report.outcome, report.longrepr = "failed", f"may not be skipped: {reason}"


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    fail_forbidden_skip((yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report():
    fail_forbidden_skip((yield).get_result())


@pytest.fixture(scope="session")
def build():
    directory = make_user_directory()
    try:
        yield Build(directory)
    finally:
        shutil.rmtree(directory)


@pytest.fixture
def make_fabric(build, request):
    """Makes private fabrics, and ends their processes after the test."""
    if build.sanitizer and request.node.get_closest_marker("unsanitized"):
        pytest.skip("needs a library built without sanitizers")
    with contextlib.ExitStack() as stack:
        yield lambda mode="default": stack.enter_context(contextlib.closing(Fabric(build, mode)))


@pytest.fixture
def fabric(make_fabric):
    return make_fabric()


# Where direct copies are refused, data takes the ring, which has a mode of its own.
@pytest.fixture(params=[pytest.param(mode, marks=[pytest.mark.thorough] * (mode == "seccomp"))
                        for mode in MODES])
def each_fabric(make_fabric, request):
    """Runs the test once in each mode."""
    return make_fabric(request.param)


@pytest.fixture
def cluster(build, request):
    """Machines on a network of their own, with a fabric each."""
    if build.sanitizer and request.node.get_closest_marker("unsanitized"):
        pytest.skip("needs a library built without sanitizers")
    try:
        made = Cluster(build)
    except Unavailable as reason:
        pytest.skip(str(reason))
    with contextlib.closing(made):
        yield made
