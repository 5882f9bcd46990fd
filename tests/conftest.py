import os
from contextlib import ExitStack
from itertools import count

import pytest
from hypothesis import HealthCheck, settings

from tests.support.needs import need
from tests.support.policies import copy_shipped
from tests.support.processes import Server

# Tests start processes while gRPC channels are open, and those processes exec at once.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def policies(tmp_path):
    """A copy of the shipped policy, to edit."""
    return copy_shipped(tmp_path / "policies")


@pytest.fixture
def serve(tmp_path):
    """Starts `rolegate serve ARGUMENTS…`, and stops it after the test."""
    numbers = count()
    with ExitStack() as servers:

        def start(*arguments, **settings):
            server = Server(tmp_path / f"server-{next(numbers)}", *arguments, **settings)
            return servers.push(server).start()

        yield start


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """A server on the shipped policy, for tests that change no rule."""
    with Server(tmp_path_factory.mktemp("shipped")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import Postgres, binaries

    need(binaries(), "PostgreSQL is not installed")
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """The URL of an empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/rules.db"
    return request.getfixturevalue("postgres").new_database()
