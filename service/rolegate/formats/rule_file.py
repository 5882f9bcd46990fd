"""Reads and writes roles.csv and addresses.csv.

Casbin's own file adapter drops or bends lines without a word, so it is never used.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, compress, count
from math import inf
from operator import ne

from rolegate.formats import titles
from rolegate.formats.cells import BLANK, split_cells
from rolegate.formats.lines import CONFLICT, CONFLICT_FIX, is_conflict_marker, shown, split_lines
from rolegate.model.errors import Malformed
from rolegate.model.names import ROLE_PREFIX
from rolegate.model.problems import Problem
from rolegate.model.rules import (
    AddressGrant,
    BadRule,
    Inclusion,
    Membership,
    Model,
    PermissionGrant,
    Rule,
    model_of,
    parse_rule,
)

FILES: dict[Model, str] = {"roles": "roles.csv", "addresses": "addresses.csv"}

_ORDER = (AddressGrant, PermissionGrant, Inclusion, Membership)
_PREFIX = re.compile(r"role\s*+:", re.IGNORECASE | re.ASCII).match


@dataclass(frozen=True, slots=True)
class RuleFile:
    """A file, read line by line. With only a `model`, it is the empty file."""

    model: Model
    text: str = ""
    problems: Sequence[Problem] = ()  # the lines that state no rule
    _by_line: Sequence[Rule | None] = (None,)
    _faults: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # line → message, fix

    def rules(self) -> Iterator[Rule]:
        """In order. One that is stated twice comes twice."""
        return filter(None, self._by_line)

    def numbered(self) -> dict[Rule, int]:
        """Each rule with the first line that states it."""
        rules: dict[Rule, int] = {}
        for number, rule in enumerate(self._by_line, 1):
            if rule:
                rules.setdefault(rule, number)
        return rules

    def edited(self, text: str) -> tuple["RuleFile", list[Rule]]:
        """The file with another text, and the rules on the lines that came or went.

        Only the new lines are parsed.
        """
        if text == self.text:
            return self, []
        old, lines = split_lines(self.text), split_lines(text)
        head = _alike(old, lines)
        tail = min(_alike(old[::-1], lines[::-1]), len(old) - head, len(lines) - head)
        end, middle = len(old) - tail, lines[head : len(lines) - tail]
        known = dict(zip(old[head:end], self._by_line[head:end], strict=True))
        faults, changed, by_line = dict(self._faults), [], list(self._by_line[:head])
        for line in middle:
            rule = known.get(line)
            if rule is None and (rule := _parse(self.model, line, faults)):
                changed.append(rule)
            by_line.append(rule)
        by_line += self._by_line[end:]
        if known:
            changed += filter(None, map(known.get, known.keys() - middle))

        faulty = {n: line for n, line in enumerate(lines if faults else (), 1) if line in faults}
        faults = {line: faults[line] for line in faulty.values()}
        problems = list(_problems(FILES[self.model], faulty, faults, by_line))
        return RuleFile(self.model, text, problems, by_line, faults), changed


def _alike(some: list[str], others: list[str]) -> int:
    """How many lines at the start are the same."""
    return next(compress(count(), map(ne, some, others)), min(len(some), len(others)))


def _parse(model: Model, line: str, faults: dict[str, tuple[str, str]]) -> Rule | None:
    try:
        if cells := split_cells(line):
            return parse_rule(model, _respelt(model, cells))
    except Malformed as error:
        fix = error.fix if isinstance(error, BadRule) else "correct it"
        faults[line] = (CONFLICT, CONFLICT_FIX) if is_conflict_marker(line) else (str(error), fix)
    return None


def _problems(
    name: str,
    faulty: Mapping[int, str],
    faults: Mapping[str, tuple[str, str]],
    by_line: Sequence[Rule | None],
) -> Iterator[Problem]:
    """Errors, but for titles and headers above the first rule."""
    first = next(compress(count(1), by_line), None)

    @cache
    def known() -> set[str]:
        cells = chain.from_iterable(rule.cells()[1:] for rule in filter(None, by_line))
        return {cell.removeprefix(ROLE_PREFIX) for cell in set(cells)}

    for number, line in faulty.items():
        message, fix = faults[line]
        above = number < (first or inf) and message != CONFLICT and len(line) <= titles.LONGEST
        # With no rule below it, prose is more likely the wrong file than a title.
        if above and (titles.names_columns(line) or (first and titles.could_be_title(line, known))):
            message, fix = "skipped as a title or header", 'start it with "#" to make it a comment'
            yield Problem(name, number, message, shown(line), fix, warning=True)
        else:
            yield Problem(name, number, message, shown(line), fix)


def _respelt(model: Model, cells: list[str]) -> list[str]:
    """Folds the words of the format itself. A name is never folded."""
    cells[0] = cells[0].lower() if cells[0] in ("P", "G") else cells[0]
    if model == "addresses":
        if len(cells) > 4 and cells[4].lower() in ("read", "write"):
            cells[4] = cells[4].lower()
    elif len(cells) > 2:
        # "role :x" is a valid user id, so where a user can stand it is left alone.
        if cells[0] == "p" or cells[1][: len(ROLE_PREFIX)].lower() == ROLE_PREFIX:
            cells[1] = _role(cells[1])
        if cells[0] == "g":
            cells[2] = _role(cells[2])
    return cells


def _role(cell: str) -> str:
    prefix = _PREFIX(cell)
    return ROLE_PREFIX + cell[prefix.end() :].lstrip(BLANK) if prefix else cell


def write_rule(rule: Rule) -> str:
    """The line that reads back as `rule`."""
    *cells, last = rule.cells()
    return ", ".join([*cells, f'"{last}"' if last.endswith(";") else last])


def write_rules(model: Model, rules: Iterable[Rule]) -> str:
    """A clean file of the rules that belong to `model`, by workspace."""
    own = [rule for rule in rules if model_of(rule) == model]
    own.sort(key=lambda rule: (rule.workspace, _ORDER.index(type(rule)), rule.cells()))
    return "".join(write_rule(rule) + "\n" for rule in own)
