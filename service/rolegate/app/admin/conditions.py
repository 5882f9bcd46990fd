"""The messages that tell of a catalog's approvals and protected patterns."""

from collections.abc import Iterable, Iterator
from itertools import islice

from rolegate.model.approval_rule import ApprovalRule
from rolegate.v1 import analysis_pb2 as pb

MOST_PATTERNS = 100


def approval_message(rule: ApprovalRule | None) -> pb.ApprovalRule | None:
    if rule is None:
        return None
    over = (pb.Threshold(selector=one.selector, most=one.most) for one in rule.over)
    return pb.ApprovalRule(by=rule.by, over=over)


def protected_messages(found: Iterable[tuple[str, str]]) -> Iterator[pb.ProtectedPattern]:
    first = islice(found, MOST_PATTERNS)
    return (pb.ProtectedPattern(kind=kind, pattern=pattern) for kind, pattern in first)
