"""When roles and places in groups end, as the admin RPCs read and show it."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from rolegate.app import messages
from rolegate.decision.holders import Holder
from rolegate.model.rules import GroupMembership, Membership

Ends = dict[str, datetime | None]  # None for never


def read_end(time: Timestamp) -> datetime:
    """Call it within the change, so that a retry after the end still gets the first outcome."""
    return messages.read_expiry(time).replace(microsecond=0)


def roles_of(holder: Holder, at: datetime) -> Ends:
    timed = [(link.role, link.until) for link in holder.links if isinstance(link, Membership)]
    return _latest([*timed, *dict.fromkeys(holder.roles).items()], at)


def groups_of(holder: Holder, at: datetime) -> Ends:
    links = (link for link in holder.links if isinstance(link, GroupMembership))
    return _latest(((link.group, link.until) for link in links), at)


def timed_roles(holder: Holder, at: datetime) -> list[Any]:
    """As the fields of TimedRole messages."""
    ends = roles_of(holder, at)
    return [{"role": role, "expire_time": end} for role, end in ends.items() if end]


def _latest(lines: Iterable[tuple[str, datetime | None]], at: datetime) -> Ends:
    """What is still held `at` that instant, sorted. A file can give one thing on several lines."""
    held = [(name, end) for name, end in lines if end is None or end > at]
    return dict(sorted(held, key=lambda line: (line[0], line[1] is None, line[1])))
