"""Names and emails: the RPCs that record them and a sign-in's groups, and their place in lists."""

import asyncio
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from google.protobuf.message import Message

from rolegate.app.admin.gate import Gate
from rolegate.app.context import CallContext
from rolegate.app.messages import read_time, time_message
from rolegate.common.profiles import mentions
from rolegate.model import expiry, limits, names
from rolegate.model.decision import Refused
from rolegate.model.errors import Malformed, NotFound
from rolegate.model.names import GROUP_PREFIX, quoted
from rolegate.store.credentials.store import CredentialStore
from rolegate.store.people import profiles as changes
from rolegate.store.scim import tables as scim
from rolegate.store.source import RuleSource
from rolegate.store.sql import profiles
from rolegate.store.sql.database import Database
from rolegate.store.sql.directory import LEASE
from rolegate.v1 import common_pb2
from rolegate.v1 import profile_pb2 as pb

_EMAIL = re.compile(r"[^\s<>@]+@[^\s<>@]+").fullmatch


class Profiles:
    def __init__(self, rules: RuleSource, database: Database, store: CredentialStore) -> None:
        self._rules = rules
        self._database = database
        self._store = store

    async def SetProfile(
        self, request: pb.SetProfileRequest, context: CallContext
    ) -> pb.SetProfileResponse:
        name, email = names.display_name(request.display_name).strip(), _read_email(request.email)
        change = changes.SetProfile(
            *_read_person(request),
            display_name=name if request.HasField("display_name") else None,
            email=email if request.HasField("email") else None,
        )
        await self._require_rules(change.workspace)
        changed = await self._store.commit(change, context.author(request))
        return pb.SetProfileResponse(changed=changed)

    async def RemoveProfile(
        self, request: pb.RemoveProfileRequest, context: CallContext
    ) -> pb.RemoveProfileResponse:
        change = changes.RemoveProfile(*_read_person(request))
        changed = await self._store.commit(change, context.author(request))
        return pb.RemoveProfileResponse(changed=changed)

    async def RecordSignIn(
        self, request: pb.RecordSignInRequest, context: CallContext
    ) -> pb.RecordSignInResponse:
        change, author = _read_sign_in(request), context.author(request)
        if change.groups:
            await self._require_rules(change.workspace)
        before, after = await self._database.read(change.plan)  # so that a repeat takes no lock
        if before != after:
            before, after = await self._store.commit(change, author)
        else:
            await asyncio.sleep(LEASE)  # whoever made this change first may still be waiting
        return pb.RecordSignInResponse(
            changed=before != after,
            skipped_groups=sorted({*request.groups} - {one.group for one in after}),
            expire_time=time_message(next((one.until for one in after), None)),
        )

    async def GetProvisioning(
        self, request: pb.GetProvisioningRequest, _: CallContext
    ) -> pb.GetProvisioningResponse:
        person = names.workspace(request.workspace), names.user(request.user)
        workspace, user = await self._database.read(lambda c: scim.provisioning(c, *person))
        return pb.GetProvisioningResponse(workspace_provisioned=workspace, user_provisioned=user)

    async def _require_rules(self, workspace: str) -> None:
        """Keeps a typo, or a sign-in to a deleted workspace, from leaving data where none looks."""
        if not (await self._rules.refreshed()).workspace(workspace).rule_count:
            raise NotFound(f"no rule names the workspace {quoted(workspace)}")


async def add_profiles(
    gate: Gate, database: Database, request: Any, context: CallContext, response: Message
) -> None:
    """Fills in the profile of each person whom a response names, from their own workspace."""
    # The people of a deleted workspace must not get the names that its successor has for their ids.
    if not (named := list(mentions(response))) or getattr(request, "include_former", False):
        return
    asked = getattr(request, "workspace", "")
    people = [(asked or getattr(one.item, "workspace", ""), one.user) for one in named]
    if not (found := await database.read(lambda c: profiles.look_up(c, people))):
        return
    if hasattr(request, "on_behalf_of") and request.HasField("on_behalf_of"):
        try:  # the name may have a new customer by now
            await gate.authorize(request, context, None, ())
        except Refused:
            return
    for person, (_, item, field) in zip(people, named, strict=True):
        if one := found.get(person):
            fields = {"display_name": one.display_name, "email": one.email}
            getattr(item, field).CopyFrom(common_pb2.Profile(**fields, by_scim=one.by_scim))


def _read_person(
    request: pb.SetProfileRequest | pb.RemoveProfileRequest | pb.RecordSignInRequest,
) -> tuple[str, str]:
    if names.has_prefix(user := names.user(request.user), GROUP_PREFIX):
        raise Malformed(f'user {quoted(user)} may not start with "{GROUP_PREFIX}"')
    return names.workspace(request.workspace), user


def _read_email(text: str) -> str:
    if len(text.encode()) > limits.EMAIL_BYTES:
        raise Malformed(f"email is over the limit of {limits.EMAIL_BYTES} bytes")
    if names.label(text, "email") and not _EMAIL(text):
        raise Malformed(f"email {quoted(text)} is not in the form NAME@DOMAIN")
    return text


def _read_sign_in(request: pb.RecordSignInRequest) -> changes.RecordSignIn:
    if len(request.groups) > limits.GROUPS:
        raise Malformed(f"groups is over the limit of {limits.GROUPS:,}")
    groups, until = set(), datetime.now(UTC)
    for name in request.groups:
        with suppress(Malformed):  # one odd name at the identity provider must not stop a sign-in
            groups.add(names.group(name))
    if request.groups:
        if not request.HasField("expire_time"):
            raise Malformed("expire_time is required, since the groups of a sign-in must end")
        latest = until + timedelta(days=limits.SIGN_IN_DAYS)
        until = expiry.in_the_future(read_time(request.expire_time).replace(microsecond=0))
        if until > latest:
            raise Malformed(f"expire_time is over the limit of {limits.SIGN_IN_DAYS} days from now")
    return changes.RecordSignIn(*_read_person(request), groups, until)
