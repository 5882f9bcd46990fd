"""What is wrong with a policy, and where."""

from collections.abc import Iterable
from dataclasses import dataclass

from rolegate.model.errors import Error
from rolegate.model.rules import Rule


@dataclass(frozen=True, slots=True)
class Problem:
    """A mistake in a policy file or table. `line` is 0 if no single line is to blame."""

    source: str
    line: int
    message: str
    text: str = ""
    fix: str = ""
    warning: bool = False

    def __str__(self) -> str:
        place = f"{self.source}:{self.line}" if self.line else self.source
        kind = "warning: " if self.warning else ""
        return f"{place}: {kind}{self.message}" + (f"; {self.fix}" if self.fix else "")


class InvalidPolicy(Error):
    """Raised for a policy that has errors. It carries every problem that was found."""

    summary = "the policy is invalid"

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        errors = errors_in(self.problems)
        more = f" (and {len(errors) - 1:,} more)" if len(errors) > 1 else ""
        super().__init__(f"{errors[0]}{more}")


def errors_in(problems: Iterable[Problem]) -> list[Problem]:
    return [problem for problem in problems if not problem.warning]


@dataclass(frozen=True, slots=True)
class RuleProblem:
    """A mistake in a well-formed rule. `at` adds the file and line, which only the reader knows."""

    rule: Rule
    message: str
    fix: str = ""
    warning: bool = False
    unknown_role: str = ""  # set if what is wrong is that the rule names this role
    plain: str = ""  # as in `Error`; it covers the fix too

    def at(self, source: str, line: int, text: str) -> Problem:
        return Problem(source, line, self.message, text, self.fix, self.warning)
