"""Reads and writes roles.csv, addresses.csv and objects.csv.

Casbin's own file adapter is not used, because it silently drops or misreads some lines.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, compress, count
from math import inf
from operator import ne
from sys import intern
from typing import get_args

from rolegate.common.rule_lines import in_quotes, join_line
from rolegate.formats import lines
from rolegate.formats.cells import BLANK, split_cells
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Malformed
from rolegate.model.names import ESCAPE, GROUP_PREFIX, ROLE_PREFIX, has_prefix, unescaped
from rolegate.model.problems import Problem
from rolegate.model.rules import (
    MODELS,
    WIDTHS,
    BadRule,
    Model,
    Rule,
    model_of,
    parse_rule,
    stored_cells,
)

FILES: dict[Model, str] = {model: f"{model}.csv" for model in MODELS}

_ORDER = get_args(Rule)  # a role's definition comes before its members
_PREFIX = re.compile(r"(role|group)\s*+:", re.IGNORECASE | re.ASCII).match
_TITLE = "skipped as a title or header", 'start it with "#" to make it a comment'
_NO_CATALOG = Catalog({}, {})


@dataclass(frozen=True, slots=True)
class RuleFile:
    """A parsed rule file. `RuleFile(model)` is an empty one, and `edited` gives it a text."""

    model: Model
    text: str = ""
    problems: Sequence[Problem] = ()  # lines that could not be parsed
    _by_line: Sequence[Rule | None] = (None,)
    _faults: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # line → message, fix
    _catalog: Catalog = _NO_CATALOG  # needed to parse groups, patterns and renamed permissions

    def rules(self) -> Iterator[Rule]:
        """Yields the rules in file order, including duplicates."""
        return filter(None, self._by_line)

    def numbered(self) -> dict[Rule, int]:
        """Returns each rule with the number of the first line that states it."""
        rules: dict[Rule, int] = {}
        for number, rule in enumerate(self._by_line, 1):
            if rule:
                rules.setdefault(rule, number)
        return rules

    def edited(self, text: str, catalog: Catalog | None = None) -> tuple["RuleFile", list[Rule]]:
        """Returns the file with a new text, and the rules on the lines that were added or removed.

        Only new lines are parsed, unless a change to the catalog affects how lines are read.
        """
        last = self._catalog
        if catalog and not (catalog.reads_rules_as(last) and catalog.renamed == last.renamed):
            anew, rules = RuleFile(self.model, _catalog=catalog).edited(text)
            return anew, [*self.rules(), *rules]
        if text == self.text:
            return self, []
        old, new = lines.split_lines(self.text), lines.split_lines(text)
        head = _alike(old, new)
        tail = min(_alike(old[::-1], new[::-1]), len(old) - head, len(new) - head)
        end, middle = len(old) - tail, new[head : len(new) - tail]
        known = dict(zip(old[head:end], self._by_line[head:end], strict=True))
        faults, changed, by_line = dict(self._faults), [], list(self._by_line[:head])
        for line in middle:
            rule = known.get(line)
            if rule is None and (rule := _parse(self.model, line, self._catalog, faults)):
                changed.append(rule)
            by_line.append(rule)
        by_line += self._by_line[end:]
        if known:
            changed += filter(None, map(known.get, known.keys() - middle))

        faulty = {n: line for n, line in enumerate(new if faults else (), 1) if line in faults}
        faults = {line: faults[line] for line in faulty.values()}
        problems = list(_problems(FILES[self.model], faulty, faults, by_line))
        return RuleFile(self.model, text, problems, by_line, faults, self._catalog), changed


def _alike(some: list[str], others: list[str]) -> int:
    """Returns how many leading lines the two lists have in common."""
    return next(compress(count(), map(ne, some, others)), min(len(some), len(others)))


def _parse(
    model: Model, line: str, catalog: Catalog, faults: dict[str, tuple[str, str]]
) -> Rule | None:
    try:
        if cells := split_cells(line, WIDTHS[model]):
            if ESCAPE in line:
                cells = [*map(unescaped, cells)]
            return parse_rule(model, _respelt(model, cells, catalog))
    except Malformed as error:
        fix = error.fix if isinstance(error, BadRule) else "correct it"
        conflict = lines.is_conflict_marker(line)
        faults[line] = (lines.CONFLICT, lines.CONFLICT_FIX) if conflict else (str(error), fix)
    return None


def _problems(
    name: str,
    faulty: Mapping[int, str],
    faults: Mapping[str, tuple[str, str]],
    by_line: Sequence[Rule | None],
) -> Iterator[Problem]:
    """Yields an error for each faulty line, or a warning for a title above the first rule."""
    first = next(compress(count(1), by_line), None)

    @cache
    def known() -> set[str]:
        cells = chain.from_iterable(rule.cells()[1:] for rule in filter(None, by_line))
        return {cell.removeprefix(ROLE_PREFIX) for cell in set(cells)}

    for number, line in faulty.items():
        # With no rule below it, prose is more likely the wrong file than a title.
        title = number < (first or inf) and lines.is_title(line, prose=bool(first), known=known)
        message, fix = _TITLE if title else faults[line]
        yield Problem(name, number, message, lines.shown(line), fix, warning=title)


def _respelt(model: Model, cells: list[str], catalog: Catalog) -> list[str]:
    """Normalizes keywords such as "ROLE:" and "Read", patterns, and renamed permissions.

    Names of users, roles and workspaces are case-sensitive, and are left as they are.
    """
    cells[0] = cells[0].lower() if cells[0] in ("P", "G", "G2") else cells[0]
    if len(cells) < 3:
        return cells
    # "role :x" is a valid user id, so where a user can stand it is left alone.
    if (
        (catalog.groups and has_prefix(cells[1], GROUP_PREFIX))
        or (model != "addresses" and has_prefix(cells[1], ROLE_PREFIX))
        or (model == "roles" and cells[0] == "p")
    ):
        cells[1] = _prefixed(cells[1])
    if model == "roles":
        cells[2] = cells[2] if cells[0] == "p" else _prefixed(cells[2])
        if cells[0] == "p" and len(cells) > 3:
            cells[3] = catalog.renamed.get(cells[3], cells[3])
        return cells
    access = 4 if model == "addresses" else 5
    if len(cells) > access:
        if cells[access].lower() in ("read", "write"):
            cells[access] = cells[access].lower()
        if model == "objects" and (type_ := catalog.objects.get(cells[3])):
            with suppress(Malformed):  # the compiler reports it
                cells[4] = type_.pattern(cells[4])
        cells[access - 1] = intern(cells[access - 1])  # many people are granted the same pattern
    return cells


def _prefixed(cell: str) -> str:
    prefix = _PREFIX(cell)
    return f"{prefix[1].lower()}:{cell[prefix.end() :].lstrip(BLANK)}" if prefix else cell


def write_rule(rule: Rule) -> str:
    """Returns a line for a person to read, or to paste into a file."""
    return _line(rule.cells())


def _line(cells: Sequence[str]) -> str:
    *others, last = cells
    return f"{join_line(others)}, {in_quotes(last)}" if last.endswith(";") else join_line(cells)


def write_rules(model: Model, rules: Iterable[Rule]) -> str:
    """Returns a file's text, with the rules that belong to `model`, sorted by workspace.

    It has escapes in place of quotes, so that Casbin's own file adapter can load it.
    """
    own = [rule for rule in rules if model_of(rule) == model]
    own.sort(key=lambda rule: (rule.workspace, _ORDER.index(type(rule)), rule.cells()))
    return "".join(_line(stored_cells(rule)) + "\n" for rule in own)
