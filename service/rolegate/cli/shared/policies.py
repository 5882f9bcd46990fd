"""Reads a policy without a running service, and prints its problems and its lines."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict

import typer
from rich.text import Text

from rolegate.cli.shared.options import (
    DEFAULT_STATE,
    Database,
    DatabaseToAsk,
    Gateway,
    Policies,
    PoliciesToAsk,
    State,
    gateway_settings,
    no_policy,
    typed,
)
from rolegate.cli.shared.output import errors, out, print_json, print_problems, working
from rolegate.common.own_files import own_files
from rolegate.common.text import printable
from rolegate.decision.directory import Directory
from rolegate.decision.linking import link
from rolegate.decision.policy import Policy
from rolegate.formats.rule_file import FILES, write_rule
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.model.rules import Rule, model_of
from rolegate.model.wording import counted
from rolegate.store.files.folder import read_folder
from rolegate.store.parsed_policy import ParsedPolicy


@dataclass
class Source:
    """The flags that name the policy to read."""

    context: typer.Context
    policies: Policies = None
    database: Database = None
    gateway: Gateway = None

    def __post_init__(self) -> None:
        if self.gateway:
            self.policies, self.database = _stores_of(self.gateway)

    def policy(self) -> Policy:
        return policy_of(self.read())

    def read(self) -> ParsedPolicy:
        if url := self.rules_database():
            return read_database(url)
        if self.policies is None:
            has_server = "server" in self.context.params
            raise no_policy("--database URL", *["--server ADDRESS"] * has_server)
        return read_policy_folder(self.policies)

    def rules_database(self) -> str | None:
        """Returns the database's URL if the rules are to be read from there, or else None."""
        if self.gateway:
            return None if self.policies else self.database
        folder_typed, url_typed = typed(self.context, "policies"), typed(self.context, "database")
        if folder_typed and url_typed:
            raise Error("give --policies or --database, not both")
        # With rules in files, ROLEGATE_DATABASE names a database that holds only credentials.
        preferred = self.policies is None or os.environ.get("ROLEGATE_RULES") == "database"
        chosen = url_typed or (preferred and not folder_typed)
        if chosen and self.policies and not self.database:
            raise Error(
                "ROLEGATE_RULES is database, so give --database URL, or type --policies DIR"
            )
        return self.database if chosen else None


@dataclass
class AccessSource(Source):
    """Names the rules and the directory, for a command that must answer as the service would."""

    policies: PoliciesToAsk = None
    database: DatabaseToAsk = None

    def policy(self, parsed: ParsedPolicy | None = None) -> Policy:
        """Returns the rules with the directory. Pass `parsed` if you have called `read`."""
        parsed = parsed or self.read()
        policy, directory = policy_of(parsed), parsed.directory
        if not self.rules_database() and (url := self.people_database):
            from rolegate.store.sql.sqlite_files import paths_of

            policy = replace(policy, protected=own_files(self.policies, *paths_of(url)))
            directory = read_directory(url)
        return link(policy, directory)

    def rules_database(self) -> str | None:
        return None if typed(self.context, "policies") else super().rules_database()

    @cached_property
    def people_database(self) -> str | None:
        """The URL of the database with the directory, keys and apps, if there is one."""
        if not self.database or typed(self.context, "database") or self.rules_database():
            return self.database
        from rolegate.store.sql.stored_policy import is_in_use

        # ROLEGATE_DATABASE may name one that the service has yet to make.
        try:
            return self.database if is_in_use(self.database) else None
        except Error as error:
            raise Error(
                f"{error}\nThe suspensions and directory groups are read from ROLEGATE_DATABASE. "
                "To ask the folder alone, unset it."
            ) from error


@dataclass
class DatabaseFlags:
    database: Database = None
    state: State = DEFAULT_STATE
    gateway: Gateway = None

    def url(self) -> str:
        from rolegate.store.sql.urls import default_url

        if self.gateway:
            return _stores_of(self.gateway)[1]
        return self.database or default_url(self.state)


def _stores_of(gateway: Path) -> tuple[Path | None, str]:
    """Returns a gateway's policy folder, if it has one, and its database."""
    settings = gateway_settings(gateway)
    if settings.database is None:
        raise Error(f"{gateway} names a service, so give that one's --policies or --database")
    return settings.policies, settings.database


def read_policy_folder(path: Path, name: str = "the policy") -> ParsedPolicy:
    with working(f"Reading {name}"):
        return read_folder(path)


def read_database(url: str) -> ParsedPolicy:
    from rolegate.store.sql.stored_policy import read_stored  # SQLAlchemy is slow to import

    with working("Reading the database"):
        return read_stored(url)


def read_directory(url: str) -> Directory:
    from rolegate.store.sql import stored_policy

    with working("Reading the directory"):
        return stored_policy.read_directory(url)


def policy_of(folder: ParsedPolicy) -> Policy:
    """Returns the policy that a service would use. Raises InvalidPolicy if it would not start."""
    invalid = errors_in(folder.problems)
    with working("Indexing the policy"):
        policy = folder.in_force()
    if policy is None:
        raise InvalidPolicy(invalid)
    if invalid:
        errors.print("These rows are invalid, and grant nothing:", style="bold")
        print_problems(invalid, err=True)
    return policy


def problems_report(problems: Sequence[Problem]) -> dict[str, object]:
    return {"valid": not errors_in(problems), "problems": problems}


def print_invalid(problems: Sequence[Problem]) -> None:
    print_problems(problems)
    warned = sum(problem.warning for problem in problems)
    warnings = f", {counted(warned, 'warning')}" if warned else ""
    out.print(f"Invalid: {counted(len(problems) - warned, 'error')}{warnings}", style="bold red")


def exit_invalid(problems: Sequence[Problem], json: bool) -> typer.Exit:
    if json:
        print_json(problems_report(problems))
    else:
        print_invalid(problems)
    return typer.Exit(1)


class Citation(TypedDict):
    source: str  # a file or a table
    line: int  # or a row's id
    text: str


def cite(folder: ParsedPolicy, rules: Iterable[Rule]) -> list[Citation]:
    """Returns the file and line, or the table and row, of each rule."""
    found = ((*folder.location(rule), write_rule(rule)) for rule in rules)
    return [Citation(source=source, line=line, text=text) for source, line, text in found]


def citation_lines(citations: Iterable[Citation], indent: int) -> Text:
    text = Text()
    for cited in citations:
        text.append(f"{' ' * indent}{cited['source']}:{cited['line']}", "cyan")
        text.append(f"  {printable(cited['text'], 2000)}\n", "dim")
    return text


def rules_as_json(rules: Iterable[Rule]) -> list[dict[str, str]]:
    return [{"file": FILES[model_of(rule)], "text": write_rule(rule)} for rule in rules]
