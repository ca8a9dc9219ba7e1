"""Fixtures for the tests of whole programs. BUILD names the build directory (default: build)."""
import contextlib
import shutil

import pytest

from fabrics import MODES, Build, Fabric, make_user_directory
from machines import Cluster
from network import Unavailable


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


@pytest.fixture(params=MODES)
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
