"""Reads and writes roles.csv and addresses.csv.

Casbin's own file adapter drops or bends lines without a word, so it is never used.
"""

import csv
import re
from collections.abc import Iterable

from rolegate.core.errors import Malformed, Problem
from rolegate.core.names import printable
from rolegate.core.rules import BadRule, Model, Rule, line_of, model_of, parse_rule

FILES: dict[Model, str] = {"roles": "roles.csv", "addresses": "addresses.csv"}


def split_lines(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text)


def read_rules(model: Model, text: str) -> tuple[dict[Rule, int], list[Problem]]:
    """Each rule with the first line that states it, and the lines that state none."""
    rules: dict[Rule, int] = {}
    problems = []
    for number, line in enumerate(split_lines(text), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            # Line by line, so that an open quote cannot swallow the rules below it.
            cells = next(csv.reader([line], skipinitialspace=True))
            rules.setdefault(parse_rule(model, [cell.strip() for cell in cells]), number)
        except (Malformed, csv.Error) as error:
            fix = error.fix if isinstance(error, BadRule) else ""
            problems.append(Problem(FILES[model], number, str(error), printable(line, 200), fix))
    return rules, problems


def write_rules(model: Model, rules: Iterable[Rule]) -> str:
    """A clean file of the rules that belong to `model`, by workspace."""
    own = [rule for rule in rules if model_of(rule) == model]
    own.sort(key=lambda rule: (rule.workspace, type(rule).__name__, rule.cells()))
    return "".join(line_of(rule) + "\n" for rule in own)
