"""Sets up and inspects a service from outside: its database and its health."""

import shutil
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rolegate.store.files.folder import read_folder
from rolegate.store.sql.database import Database
from rolegate.store.sql.directory import LEASE
from rolegate.store.sql.planning import plan_apply
from tests.support.policies import copy_shipped
from tests.support.rpc import call
from tests.support.templates import migrated


def apply(url, folder):
    plan_apply(migrated(url), read_folder(folder), overwrite=True).commit("")
    return url


def sql(url, *statements):
    """Plain SQL, as an operator would type it. Returns the last statement's rows, if it has any."""
    with Database(url) as database:
        return _run(database, *statements)


def _run(database, *statements):
    with database.engine.begin() as connection:
        for statement in statements:
            result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def health(server, service=""):
    with grpc.insecure_channel(server.address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=20)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)


class SharedService:
    """A server or an engine that many tests use in turn."""

    def __init__(self, service):
        self._service = service
        service.applied = None  # the revision after a reset; a test clears it to force an apply
        self._database = Database(service.database)
        self._policy = None
        self._history_kept = 0
        self._served = None  # what the last reset wrote into a folder of rules, and when

    def reset(self, policy=None):
        """Returns the service with no credentials, and with the shipped policy or `policy`.

        `policy` is a module with a function `write(folder)`, such as `tenants`. The history is
        empty but for the change from the shipped policy to that one.
        """
        if not self._service.url:
            self._clear()
            self._swap_folder(policy.write if policy else copy_shipped)
            return self._service
        if policy and policy is self._policy:
            self._put_in_force(policy.write)
            self._clear()
            return self._service
        self._policy, self._history_kept = None, 0
        self._put_in_force(copy_shipped)
        self._clear()
        if policy:
            self._put_in_force(policy.write)
            self._policy, self._history_kept = policy, self._newest("id", "history")
        return self._service

    def close(self):
        self._database.close()

    def _swap_folder(self, write):
        """Renames a new folder into place, since a save in place is doubted for some seconds."""
        folder = self._service.policies
        if self._served != (write, _change_times(folder)):
            write(draft := folder.with_name("draft"))
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
            call(self._service.client(), "GetStatus")  # it is read before the test can edit it
            self._served = write, _change_times(folder)

    def _put_in_force(self, write):
        folder, url = self._service.policies, self._service.url
        if rewritten := _contents(folder) != _written_by(write):
            shutil.rmtree(folder, ignore_errors=True)
            write(folder)
        if rewritten or self._newest("revision", "revision") != self._service.applied:
            apply(url, folder)
            self._service.applied = self._newest("revision", "revision")

    def _clear(self):
        tables = ("api_key", "approval", "request", "workspace_start", "sighting")
        tables += ("person", "suspension", "in_group", "managed_group")
        tables += ("erasure", "erased")
        tables += ("scim_token", "scim_resource")
        tables += ("invitation", "vault_item", "counted_call", "waiting_call")
        # No trigger watches the directory. A new stamp makes the service read it all again.
        if _run(self._database, "SELECT 1 FROM rolegate_hash_key"):
            tables += ("hash_key",)
        _run(
            self._database,
            *(f"DELETE FROM rolegate_{table}" for table in tables),
            f"DELETE FROM rolegate_history WHERE id > {self._history_kept}",
        )
        if "hash_key" in tables:
            _run(self._database, f"UPDATE rolegate_directory_revision SET stamp = '{uuid4().hex}'")
            time.sleep(LEASE)

    def _newest(self, column, table):
        [(newest,)] = _run(self._database, f"SELECT max({column}) FROM rolegate_{table}")
        return newest or 0


@cache
def _written_by(write):
    with TemporaryDirectory() as folder:
        return _contents(write(Path(folder)))


def _change_times(folder):
    return {path.name: path.lstat().st_ctime_ns for path in folder.glob("*")}


def _contents(folder):
    """Maps each name in the folder to the file's bytes, or to None if it is not a plain file."""
    plain = (path for path in folder.glob("*") if path.is_file() and not path.is_symlink())
    return dict.fromkeys(p.name for p in folder.glob("*")) | {p.name: p.read_bytes() for p in plain}
