import asyncio
import gc
import os
from contextlib import ExitStack
from functools import cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, settings

from tests.support.needs import need
from tests.support.policies import copy_shipped
from tests.support.processes import Server
from tests.support.services import reset
from tests.support.transports import Embedded

# Tests start processes while gRPC channels are open, and those processes exec at once.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # The SDKs and their models are millions of objects, which every collection would walk again.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


class _Loop(asyncio.SelectorEventLoop):
    def call_soon_threadsafe(self, *arguments, **settings):
        # gRPC hands over a cancelled call's last event late, and would fail the next test with it.
        return None if self.is_closed() else super().call_soon_threadsafe(*arguments, **settings)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"loop_factory": _Loop}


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


@pytest.fixture(scope="session")
def services(request, tmp_path_factory):
    """Gives a service on the shipped policy, for a transport and a source of rules.

    Each is kept for the next test, since starting a server takes a second. It has a copy of the
    policy in `.policies`, and its credentials in `.database`. If the rules are there, so is `.url`.
    """
    with ExitStack() as running:

        @cache
        def kept(transport, source):
            home = tmp_path_factory.mktemp(f"{transport}-{source}")
            policies, database = copy_shipped(home / "policies"), f"sqlite:///{home}/rolegate.db"
            if source == "postgresql":
                database = request.getfixturevalue("postgres").new_database()
            rules = "files" if source == "files" else "database"
            if transport == "embedded":
                return running.enter_context(Embedded(policies, database, rules))
            flags = ("--policies", policies, "--database", database, "--rules", rules)
            server = running.enter_context(Server(home, *flags))
            server.policies, server.database = policies, database
            server.url = None if source == "files" else database
            return server

        yield lambda transport, source: reset(kept(transport, source))


@pytest.fixture
def transport():
    """How a test reaches the service. Under app/, each test runs on every transport."""
    return "grpc"


@pytest.fixture
def on_files(services, transport):
    return services(transport, "files")


@pytest.fixture(params=["sqlite", "postgresql"])
def on_sql(request, services, transport):
    return services(transport, request.param)


@pytest.fixture(params=["files", "sqlite", "postgresql"])
def on_any(request, services, transport):
    return services(transport, request.param)


@pytest.fixture
def socket_path():
    """Not under tmp_path, which can be longer than a socket's path may be."""
    with TemporaryDirectory() as folder:
        yield Path(folder, "rolegate.sock")
