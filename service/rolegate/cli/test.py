"""`rolegate test`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import typer
from rich.text import Text

from rolegate.analysis.expectations import failures
from rolegate.cli.shared.options import Json, Policies, flag, no_policy
from rolegate.cli.shared.output import out, print_json, working
from rolegate.cli.shared.policies import (
    Citation,
    citation_lines,
    cite,
    exit_invalid,
    read_policy_folder,
)
from rolegate.common.text import printable
from rolegate.formats.expectations_file import EXPECTATIONS, read_expectations
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.model.wording import counted
from rolegate.store.files.folder import read_text


class _Failure(TypedDict):
    line: int
    message: str
    rules: list[Citation]


class _Result(NamedTuple):
    name: str
    line: int
    failures: list[_Failure]


def test(
    policies: Policies = None,
    junit: Annotated[Path | None, flag("--junit FILE", "Also write a JUnit XML report.")] = None,
    json: Json = False,
) -> None:
    try:
        if policies is None:
            raise no_policy()
        folder = read_policy_folder(policies)
    except Error as error:
        _write_junit(junit, [], [Problem(EXPECTATIONS, 0, str(error))])
        raise
    problems = errors_in(folder.problems)
    try:
        expectations = read_expectations(read_text(policies / EXPECTATIONS))
    except InvalidPolicy as error:
        problems += error.problems
    if problems:
        _write_junit(junit, [], problems)
        raise exit_invalid(problems, json)

    results = []
    with working("Testing"):
        policy = folder.policy()
        for expected in expectations:
            found = [
                _Failure(line=f.line, message=f.message, rules=cite(folder, f.rules))
                for f in failures(policy, expected)
            ]
            results.append(_Result(expected.name, expected.line, found))
    failed = [result for result in results if result.failures]
    _write_junit(junit, results, [])
    if json:
        tests = [result._asdict() | {"passed": not result.failures} for result in results]
        print_json({"valid": True, "passed": not failed, "tests": tests})
    else:
        for result in failed:
            out.print(Text.assemble(("FAILED ", "bold red"), printable(result.name, 600)))
            out.print(_reasons(result))
        summary = f"{counted(len(results) - len(failed), 'test')} passed"
        summary += f", {len(failed):,} failed" if failed else ""
        out.print(summary, style="bold red" if failed else "green")
    raise typer.Exit(1 if failed else 0)


def _reasons(result: _Result) -> Text:
    text = Text()
    for failure in result.failures:
        text.append(f"  {EXPECTATIONS}:{failure['line']}: {printable(failure['message'], 2000)}\n")
        text.append(citation_lines(failure["rules"], 6))
    return text


def _write_junit(
    path: Path | None, results: Sequence[_Result], problems: Sequence[Problem]
) -> None:
    """Writes the JUnit report, if one was asked for.

    `problems` that kept the tests from running are written as one test in error, so that CI never
    shows a report left over from an earlier run.
    """
    if path is None:
        return
    counts = {
        "tests": str(len(results) + bool(problems)),
        "failures": str(sum(bool(result.failures) for result in results)),
        "errors": str(int(bool(problems))),
    }
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", {"name": "rolegate"} | counts)
    # `printable` also escapes the characters that XML cannot hold.
    for result in results:
        where = {"classname": "expectations", "file": EXPECTATIONS, "line": str(result.line)}
        case = SubElement(suite, "testcase", where, name=printable(result.name, 600))
        if result.failures:
            message = printable(result.failures[0]["message"], 2000)
            SubElement(case, "failure", message=message).text = _reasons(result).plain
    if problems:
        case = SubElement(suite, "testcase", classname="expectations", name="the files are valid")
        lines = [printable(str(problem), 2000) for problem in problems]
        SubElement(case, "error", message=lines[0]).text = "\n".join(lines)
    indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
