"""Reads and writes roles.csv and addresses.csv.

Casbin's own file adapter drops or bends lines without a word, so it is never used.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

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


def read_rules(model: Model, text: str) -> tuple[dict[Rule, int], list[Problem]]:
    """Each rule with the first line that states it, and the lines that state none."""
    rules: dict[Rule, int] = {}
    problems = []
    lines = split_lines(text)
    for number, line in enumerate(lines, 1):
        try:
            if cells := split_cells(line):
                rules.setdefault(parse_rule(model, _respelt(model, cells)), number)
        except Malformed as error:
            message, fix = str(error), error.fix if isinstance(error, BadRule) else "correct it"
            if is_conflict_marker(line):
                message, fix = CONFLICT, CONFLICT_FIX
            problems.append(Problem(FILES[model], number, message, shown(line), fix))
    return rules, list(_excusing_titles(problems, lines, rules))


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


def _excusing_titles(
    problems: list[Problem], lines: list[str], rules: dict[Rule, int]
) -> Iterator[Problem]:
    first = next(iter(rules.values()), len(lines) + 1)
    known: set[str] = set()
    if problems and problems[0].line < first:
        known = {cell.removeprefix(ROLE_PREFIX) for rule in rules for cell in rule.cells()[1:]}
    for problem in problems:
        line = lines[problem.line - 1]
        if problem.line > first or problem.message == CONFLICT or len(line) > titles.LONGEST:
            yield problem
        # With no rule below it, prose is more likely the wrong file than a title.
        elif titles.names_columns(line) or (rules and titles.could_be_title(line, known)):
            message, fix = "skipped as a title or header", 'start it with "#" to make it a comment'
            yield replace(problem, message=message, fix=fix, warning=True)
        else:
            yield problem


def write_rule(rule: Rule) -> str:
    """The line that reads back as `rule`."""
    *cells, last = rule.cells()
    return ", ".join([*cells, f'"{last}"' if last.endswith(";") else last])


def write_rules(model: Model, rules: Iterable[Rule]) -> str:
    """A clean file of the rules that belong to `model`, by workspace."""
    own = [rule for rule in rules if model_of(rule) == model]
    own.sort(key=lambda rule: (rule.workspace, _ORDER.index(type(rule)), rule.cells()))
    return "".join(write_rule(rule) + "\n" for rule in own)
