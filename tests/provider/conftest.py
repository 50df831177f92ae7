import os

import pytest

from fabricctl import provider
from harness.mpi import Library, Missing


def give_up(lack):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it needs {lack}")


@pytest.fixture(scope="session", autouse=True)
def built_provider():
    if trouble := provider.trouble():
        give_up(f"the provider: {trouble}")


@pytest.fixture(scope="session")
def install():
    def install(name, python=False):
        try:
            return Library(name, python)
        except Missing as lack:
            give_up(lack)

    return install


@pytest.fixture(scope="session")
def mpich(install):
    return install("mpich")


@pytest.fixture(scope="session")
def open_mpi(install):
    return install("openmpi")


@pytest.fixture(scope="session")
def intel_mpi(install):
    return install("intel")


# CI has time for Intel MPI only in the tests that name it.
@pytest.fixture(scope="session", params=["mpich", "openmpi", pytest.param("intel", marks=pytest.mark.long)])
def mpi(install, request):
    return install(request.param)
