import asyncio
import gc
import os
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import cache, partialmethod
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from zlib import crc32

import jinja2
import pytest
from hypothesis import HealthCheck, settings

from tests.support.certificates import self_signed
from tests.support.needs import need
from tests.support.policies import copy_shipped
from tests.support.processes import Server
from tests.support.services import SharedService
from tests.support.templates import migrated
from tests.support.transports import Embedded

# Tests start processes while gRPC channels are open, and those processes exec at once.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


# What the gate takes only one of, for each test.
_ALTERNATIVES = ("sqlite", "postgresql", "grpc", "embedded")


def pytest_addoption(parser):
    words = "run each test with only one of its databases and transports"
    parser.addoption("--sample", action="store_true", help=words)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """With --sample, a test's name picks its variant, so the tests of a file still cover all."""
    if not config.getoption("sample"):
        return
    variants = defaultdict(list)
    for item in items:
        name, _, parameters = item.nodeid.partition("[")
        others = [one for one in parameters[:-1].split("-") if one not in _ALTERNATIVES]
        variants["-".join([name, *others])].append(item)
    chosen = {some[crc32(name.encode()) % len(some)] for name, some in variants.items()}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_collection():
    # The SDKs and their models are millions of objects, which the garbage collector would walk
    # again and again, both while they are imported and afterwards.
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()
    gc.set_threshold(20_000, 20, 100)


class _Loop(asyncio.SelectorEventLoop):
    def call_soon_threadsafe(self, *arguments, **settings):
        # gRPC hands over a cancelled call's last event late, and would fail the next test with it.
        return None if self.is_closed() else super().call_soon_threadsafe(*arguments, **settings)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"loop_factory": _Loop}


@pytest.fixture(scope="session", autouse=True)
def _compile_each_template_once(tmp_path_factory):
    """Each host application has its own Jinja environment, and most tests of pages make one."""
    compiled = jinja2.FileSystemBytecodeCache(tmp_path_factory.mktemp("jinja"))
    with pytest.MonkeyPatch.context() as patch:
        caching = partialmethod(jinja2.Environment.__init__, bytecode_cache=compiled)
        patch.setattr(jinja2.Environment, "__init__", caching)
        yield


@pytest.fixture(scope="session", autouse=True)
def _trust_no_public_authority(tmp_path_factory):
    """Tests reach only loopback, and each HTTP client would parse all the system's certificates."""
    certificate, _ = self_signed(tmp_path_factory.mktemp("trust"), "unused")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(certificate))
        yield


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
    """`services(transport, source, policy=None)` returns a service that has just been reset.

    Tests share each service, since a start is slow. Its policy folder is `.policies`, and the URL
    of its database is `.database`. `.url` is that URL if the rules are stored there, or else None.
    """
    with ExitStack() as running:

        def start(transport, source):
            home = tmp_path_factory.mktemp(f"{transport}-{source}")
            policies, database = copy_shipped(home / "policies"), f"sqlite:///{home}/rolegate.db"
            if source == "postgresql":
                database = request.getfixturevalue("postgres").new_database()
            migrated(database)
            rules = "files" if source == "files" else "database"
            if transport == "embedded":
                return running.enter_context(Embedded(policies, database, rules))
            flags = ("--policies", policies, "--database", database, "--rules", rules)
            server = running.enter_context(Server(home, *flags))
            server.policies, server.database = policies, database
            server.url = None if source == "files" else database
            return server

        @cache
        def shared(transport, source):
            return running.enter_context(closing(SharedService(start(transport, source))))

        yield lambda transport, source, policy=None: shared(transport, source).reset(policy)


@pytest.fixture
def transport():
    """How a test reaches the service. Under app/, each test runs on every transport."""
    return "grpc"


def _policy_of(request):
    marker = request.node.get_closest_marker("policy")
    return marker.args[0] if marker else None


@pytest.fixture
def on_files(request, services, transport):
    return services(transport, "files", _policy_of(request))


@pytest.fixture(params=["sqlite", "postgresql"])
def on_sql(request, services, transport):
    return services(transport, request.param, _policy_of(request))


@pytest.fixture(params=["files", "sqlite", "postgresql"])
def on_any(request, services, transport):
    return services(transport, request.param, _policy_of(request))


@pytest.fixture
def socket_path():
    """Not under tmp_path, which can be longer than a socket's path may be."""
    with TemporaryDirectory() as folder:
        yield Path(folder, "rolegate.sock")
