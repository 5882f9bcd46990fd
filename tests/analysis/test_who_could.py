"""An answer about the past must be the one that the rules of that time give."""

from datetime import timedelta
from itertools import pairwise
from random import Random

import pytest

from rolegate.analysis.past import Change, Past, Period
from rolegate.analysis.who_can import Question, who_can
from rolegate.analysis.who_could import PastSearch, Position
from rolegate.model.selection import ROLE_LINES, user_of
from tests.analysis import companies
from tests.analysis.companies import LATER, NOW, SOON

TIMES = [NOW + timedelta(days=200 * step) for step in range(6)]
END = TIMES[-1]  # so the last change comes after the period


def past_of(catalog, states):
    """Like the store, it lists the first rules of only those whom a later change names."""
    changes = [
        Change(time, new - old, old - new, None)
        for time, (old, new) in zip(TIMES[1:], pairwise(states), strict=True)
    ]
    named = {ROLE_LINES, *(user_of(rule) for c in changes for rule in (*c.added, *c.removed))}
    first = {subject: {r for r in states[0] if user_of(r) == subject} for subject in named}
    present = companies.build(catalog, states[-1])
    return Past("acme", Period(NOW, END), present, catalog, first, changes[:-1])


@pytest.mark.parametrize("seed", range(30))
def test_each_instant_of_a_period_agrees_with_who_can(seed):
    random = Random(seed)
    catalog, states = companies.some_catalog(random), [companies.some_rules(random)]
    for _ in TIMES[1:]:
        states.append(companies.edited(random, states[-1]))
    policies = {
        at: companies.build(catalog, states[sum(time <= at for time in TIMES) - 1], at)
        for at in (*TIMES[:-1], SOON, LATER)
    }
    for tool in catalog.tools:
        kind = random.choice(sorted(companies.VALUES))
        for question in Question(tool), Question(tool, random.choice(companies.VALUES[kind]), kind):
            search = PastSearch(past_of(catalog, states), question)
            rows, (entry, target) = list(search.answer().holders), question.by(catalog)
            for at, policy in policies.items():
                then = [r for r in rows if r.start <= at < (r.end or END)]
                expected = who_can(policy, entry, "acme", target).holders
                assert [row._replace(start=None, end=None) for row in then] == list(expected)
            for number, row in enumerate(rows):
                assert (
                    list(search.answer(Position(row.subject, (), row.start)).holders)
                    == rows[number:]
                )
