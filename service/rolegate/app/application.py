"""Assembles the parts of the service, for a transport to call."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from rolegate.app.accounts import AccountService
from rolegate.app.admin.changes import ChangeRequest, Changes
from rolegate.app.admin.credentials import Credentials
from rolegate.app.admin.erasure import Erasure
from rolegate.app.admin.gate import Gate
from rolegate.app.admin.lists import Lists
from rolegate.app.admin.previews import Previews
from rolegate.app.admin.questions import Questions
from rolegate.app.admin.reach import Reaches
from rolegate.app.admin.reports import Reports
from rolegate.app.admin.scim import ScimTokens
from rolegate.app.admin.suspensions import Suspensions
from rolegate.app.admin.waiting_calls import WaitingCalls
from rolegate.app.checks import Checks, Observer, Tracer
from rolegate.app.context import CallContext, WaitLimit, party_of
from rolegate.app.invitations import Invitations
from rolegate.app.logs.common import DATABASE, LogSettings
from rolegate.app.logs.database_log import DatabaseLog
from rolegate.app.monitor import Monitor
from rolegate.app.oauth import OAuthService
from rolegate.app.policy_service import PolicyService
from rolegate.app.profiles import Profiles, add_profiles
from rolegate.app.scim.endpoint import ScimEndpoint
from rolegate.app.spending import OnWaiting, Spending
from rolegate.app.vault import VaultItems
from rolegate.model.errors import Error, FailedPrecondition, Outage
from rolegate.store.calls.store import CallStore
from rolegate.store.credentials.claims import CredentialLookup
from rolegate.store.credentials.last_use import LastUse
from rolegate.store.credentials.store import CredentialStore
from rolegate.store.credentials.vault import VaultStore
from rolegate.store.files.source import FileSource
from rolegate.store.membership.in_database import DatabaseTracker
from rolegate.store.membership.in_folder import FolderTracker
from rolegate.store.membership.tracker import MembershipTracker
from rolegate.store.oauth.store import OAuthStore
from rolegate.store.people.source import DirectorySource
from rolegate.store.source import Logger, RuleSource
from rolegate.store.sql.database import Database
from rolegate.store.sql.source import SqlSource
from rolegate.store.sql.sqlite_files import paths_of
from rolegate.v1 import account_pb2, admin_pb2, oauth_pb2, policy_pb2

Handler = Callable[[Any, CallContext], Awaitable[Message | bytes]]  # bytes: an encoded message
Job = Callable[[], Awaitable[None]]

POLICY_SERVICE = policy_pb2.DESCRIPTOR.services_by_name["PolicyService"]
ACCOUNT_SERVICE = account_pb2.DESCRIPTOR.services_by_name["AccountService"]
OAUTH_SERVICE = oauth_pb2.DESCRIPTOR.services_by_name["OAuthService"]
ADMIN_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["AdminService"]

_PAUSE = 0.5  # seconds between the runs of a background job
_LAST_WAIT = 2.0  # seconds that each last write may take at shutdown


class Application:
    """The service. Rules come from the folder `policies`, or from the database if that is None.

    Without a database it writes nothing to disk, and has no keys, apps or history. The constructor
    raises Error if the service cannot start. Afterwards, use it from one event loop only.
    """

    def __init__(
        self,
        policies: Path | None,
        database_url: str | None,
        log: Logger,
        *,
        last_good: Path | None = None,
        observers: Sequence[Observer] = (),
        tracer: Tracer | None = None,
        decision_log: LogSettings | None = None,
        own_files: Sequence[Path] = (),
        needs_policy: bool = True,
        on_waiting: OnWaiting | None = None,
    ) -> None:
        own = [*own_files, *paths_of(database_url)]
        self._file_log = self._database_log = None
        if decision_log and decision_log.target != DATABASE:
            # Imported late: its writer needs modules that only Unix has.
            from rolegate.app.logs.file_log import FileLog

            self._file_log = FileLog(decision_log, log)
            if decision_log.target != "-":
                own.append(Path(decision_log.target))
        database = self._database = None if database_url is None else Database(database_url)
        stored, self._tracker = _open_rules(policies, database, log, last_good, own, needs_policy)
        rules = DirectorySource(stored, database) if database else stored
        self.directory_version = rules.version if isinstance(rules, DirectorySource) else None
        rules_are_stored = rules.kind == "database"
        if decision_log and not self._file_log:
            assert database is not None
            self._database_log = DatabaseLog(database, decision_log, log, numbered=rules_are_stored)
        self.decision_log = self._file_log or self._database_log
        if self.decision_log:
            observers = [*observers, self.decision_log.record]

        self._claims = self._last_use = store = None
        if database and self._tracker:
            self._claims = CredentialLookup(database, rules_are_stored, self._tracker)
            self._last_use = LastUse(database)
            store = CredentialStore(database, stored, self._tracker)
        self._calls = CallStore(database) if database else None
        self.spending = Spending(self._calls, on_waiting, numbered=rules_are_stored)
        self.checks = Checks(rules, self._claims, self._last_use, self.spending, observers, tracer)
        self.monitor = Monitor(rules, database, log)
        self.feed = self.monitor.feed
        self.scim = ScimEndpoint(database, store, self.checks.fairness)
        gate = self._gate = Gate(rules, self.checks)
        self._changes = Changes(rules, database, self.checks)
        credentials, invitations = Credentials(gate, store), Invitations(gate, self._changes, store)

        # For each service of the API, the objects that have its RPCs as methods.
        self._services: dict[ServiceDescriptor, Sequence[object]] = {
            POLICY_SERVICE: [PolicyService(self.checks)],
            ADMIN_SERVICE: [
                Lists(gate, database),
                Previews(gate, self._changes),
                Questions(gate, database, store),
                Reaches(gate, database, credentials),
                Reports(gate, database, self.monitor, self._database_log),
                Suspensions(gate, database, store),
                ScimTokens(gate, database, store),
                Erasure(gate, stored, database),
                WaitingCalls(gate, self._calls, store),
                credentials,
                invitations,
            ],
        }
        if database and store and self._tracker:
            profiles = Profiles(rules, database, store)
            vault = VaultItems(VaultStore(database, store, self._tracker))
            self._services[ACCOUNT_SERVICE] = [AccountService(store), profiles, invitations, vault]
            self._services[OAUTH_SERVICE] = [OAuthService(OAuthStore(database, store), rules, log)]
        self._rules, self._log, self._waiting = rules, log, WaitLimit()
        self._jobs: list[asyncio.Task[None]] = []

    def handler(self, method: MethodDescriptor) -> Handler:
        """Returns the function that answers a unary RPC."""
        parts = self._services.get(method.containing_service)
        if parts is None:
            return _needs_database
        work: Handler = self._changes.make
        if not issubclass(GetMessageClass(method.input_type), ChangeRequest):
            work = next(getattr(p, method.name) for p in parts if hasattr(p, method.name))
        if method.containing_service is POLICY_SERVICE:
            return work  # checks have their own limit, so a backlog of changes never delays them

        async def waiting(request: Any, context: CallContext) -> Message | bytes:
            party = party_of(request, method)
            async with (
                self._waiting.slot(context.deadline, party.person) as deadline,
                self.checks.fairness.ticket(party, deadline),
            ):
                response = await work(request, context)
                if self._database and isinstance(response, Message):
                    await add_profiles(self._gate, self._database, request, context, response)
                return response

        return waiting

    def for_caller(self, error: Exception, method: str) -> Error:
        """Returns the error to report. An internal error is logged, and its details are hidden."""
        if isinstance(error, Error) and error.code != Error.code:
            return error
        self._log.error("internal error", method=method, exc_info=error)
        return Error("internal error; rolegate's log has more")

    async def start(self, *extra_jobs: Job) -> None:
        """Polls the policy and the database once, and then starts the background jobs."""
        monitor = self.monitor
        jobs: list[Job] = [monitor.follow_policy, monitor.poll_database]
        jobs += monitor.publish_credential_changes, monitor.note_history_gaps
        if self._tracker:
            jobs.append(self._tracker.try_to_catch_up)
        await asyncio.gather(*(job() for job in jobs))
        jobs.append(self.spending.prune)
        if self._last_use:
            jobs.append(self._last_use.write)
        if self._file_log:
            jobs.append(self._file_log.reopen_if_rotated)
        self._jobs = [asyncio.create_task(self._repeat(job)) for job in (*jobs, *extra_jobs)]

    def stop(self) -> None:
        """Cancels the background jobs. Calls are still answered."""
        for task in self._jobs:
            task.cancel()

    async def finish(self) -> None:
        """After the last call, waits briefly to store pending holds and times of last use."""
        if self._tracker:
            with suppress(Outage, TimeoutError):
                await asyncio.wait_for(self._tracker.finish(), _LAST_WAIT)
        if self._last_use:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._last_use.write(), _LAST_WAIT)

    def close(self) -> None:
        """Releases files and connections. Call it once nothing runs on the event loop."""
        users = self._database_log, self._rules, self._claims, self._calls, self.monitor
        for part in (*users, self._database):
            if part is not None:
                part.close()

    async def _repeat(self, job: Job) -> None:
        while True:
            await asyncio.sleep(_PAUSE)
            try:
                await job()
            except Exception as error:
                # An exiting program shuts down its thread pools before it stops an engine.
                if not str(error).startswith("cannot schedule new futures"):
                    self._log.exception("internal error")


def _open_rules(
    policies: Path | None,
    database: Database | None,
    log: Logger,
    last_good: Path | None,
    own_files: Sequence[Path],
    needs_policy: bool,
) -> tuple[RuleSource, MembershipTracker | None]:
    """Opens the source of rules, and migrates the database if there is one."""
    if policies is None:
        assert database is not None
        database.migrate()
        return SqlSource(database, log, own_files), DatabaseTracker(database, log)
    queue = database is not None
    folder = FileSource(
        policies, log, last_good, own_files, queue_readings=queue, needed=needs_policy
    )
    if database is None:
        return folder, None
    database.migrate()  # only after the folder has loaded, so an invalid one leaves it untouched
    return folder, FolderTracker(folder, database, log)


async def _needs_database(_: object, __: CallContext) -> NoReturn:
    raise FailedPrecondition("keys and apps are kept in a database, and none was given")
