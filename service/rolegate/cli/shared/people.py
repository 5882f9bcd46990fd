"""Shows people's names and emails in the commands' output, always beside their ids."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Protocol, TypeVar, cast

from rolegate.cli.shared.connection import Connection
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import warn
from rolegate.client import RolegateError
from rolegate.common.profiles import HasName, known_as
from rolegate.model.errors import Error
from rolegate.model.people import Suspender
from rolegate.v1 import admin_pb2
from rolegate.v1.common_pb2 import GroupSource, Profile
from rolegate.v1.suspension_pb2 import SuspensionSource

Search = Annotated[
    str, flag("--search TEXT", "Only people whose id, display name or email contains this text.")
]

_T = TypeVar("_T")
_MOST_SUGGESTED = 5


class Named(Protocol):
    @property
    def profile(self) -> Profile: ...


def with_names(
    header: Sequence[str], rows: Iterable[Sequence[_T]], people: Iterable[Named]
) -> tuple[Sequence[str], Iterable[Sequence[_T | str]]]:
    """Appends columns for the name and email of each row's person, unless nobody has either."""
    names = [(one.profile.display_name, one.profile.email) for one in people]
    if not any(map(any, names)):
        return header, rows
    titles = ["DISPLAY NAME", "EMAIL"] if header[0].isupper() else ["display name", "email"]
    return [*header, *titles], [[*row, *name] for row, name in zip(rows, names, strict=True)]


def named(user: str, profile: HasName | None) -> str:
    return f"{user} ({name})" if profile and (name := known_as(profile)) else user


def suspender(number: SuspensionSource.ValueType) -> Suspender:
    name = SuspensionSource.Name(number).removeprefix("SUSPENSION_SOURCE_")
    return cast(Suspender, name.lower())


def group_source(number: GroupSource.ValueType) -> str:
    """Returns "rule", "SCIM", "sign-in" or "asserted"."""
    word = GroupSource.Name(number).removeprefix("GROUP_SOURCE_")
    return word if word == "SCIM" else word.lower().replace("_", "-")


def suggest_ids(connection: Connection, workspace: str, typed: str) -> None:
    """Names the people whom a --user that matched nothing may have meant by name or email.

    It never picks one, since anyone can take another person's id as their name.
    """
    if not (workspace and typed):
        return
    request = admin_pb2.ListPeopleRequest(
        workspace=workspace, search=typed, page_size=_MOST_SUGGESTED
    )
    with suppress(RolegateError, Error):  # the user in --as may not be allowed to list people
        found = connection.call(connection.client.admin.ListPeople, request).people
        if found and all(one.user != typed for one in found):
            meant = ", ".join(named(one.user, one.profile) for one in found)
            warn(f"--user takes an id. Did you mean {meant}?")
