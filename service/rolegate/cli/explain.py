"""`rolegate explain`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from rolegate.cli.reports.citations import Citation, citation_lines, cite
from rolegate.cli.reports.problems import policy_of
from rolegate.cli.shared.options import Database, Json, Policies, flag
from rolegate.cli.shared.output import errors, out, print_json, working
from rolegate.cli.shared.questions import call_arguments
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.lines import shown
from rolegate.formats.rule_file import FILES, write_rule
from rolegate.formats.toml_file import TomlFile
from rolegate.model import names
from rolegate.model.callers import Caller
from rolegate.model.catalog import Kind
from rolegate.model.names import printable, quoted
from rolegate.model.request import Request
from rolegate.model.rules import model_of
from rolegate.model.wording import counted

if TYPE_CHECKING:
    from rolegate.analysis.explain import Finding
    from rolegate.analysis.remedies import Remedy
    from rolegate.store.parsed_policy import ParsedPolicy

_BEYOND_RULES = {
    "unknown_tool": f"No rule can allow this until {CATALOG} has an entry for it.",
    "missing_scope": "The credential's scopes must include the permission: no line can give that.",
    "address_required": "The call must name its address, as in --arg {argument}=ADDRESS.",
    "invalid_address": "The call must give exactly one address in each value.",
}


def explain(
    context: typer.Context,
    user: Annotated[str, typer.Argument(metavar="USER")],
    workspace: Annotated[str, typer.Argument(metavar="WORKSPACE")],
    tool: Annotated[str, typer.Argument(metavar="TOOL")],
    arg: Annotated[
        list[str] | None,
        flag("--arg", "An argument of the call. Repeat it for a list.", metavar="NAME=VALUE"),
    ] = None,
    scope: Annotated[
        list[str] | None,
        flag("--scope", "Narrow the caller to this permission. Repeatable.", metavar="PERMISSION"),
    ] = None,
    kind: Annotated[Kind, flag("--kind", "What TOOL names.")] = "tool",
    policies: Policies = None,
    database: Database = None,
    json: Json = False,
) -> None:
    """Show each step of a decision, and the lines that would allow it. Exits 1 if refused."""
    from rolegate.analysis.explain import explain as findings_of
    from rolegate.analysis.remedies import remedies
    from rolegate.cli.shared.sources import read_source, say_if_shipped
    from rolegate.decision.decide import decide

    caller = Caller(names.user(user), frozenset(scope) if scope else None)
    arguments = call_arguments(arg or [])
    request = Request(caller, workspace, tool, arguments, kind=kind)
    say_if_shipped(policies, database)
    folder = read_source(context, policies, database)
    policy = policy_of(folder)
    with working("Deciding"):
        decision = decide(policy, request, traced=True)
        refusal, entry = decision.refusal, decision.entry
        in_catalog = [_catalog_line(folder, kind, entry.name)] if entry else []
        cited = [
            (step, in_catalog if step.about == "catalog" else cite(folder, step.rules))
            for step in findings_of(policy, decision)
        ]
        ways = remedies(policy, decision)

    if json:
        print_json(
            {
                "allowed": refusal is None,
                "refusal": refusal and {"code": refusal.code, "message": refusal.message},
                "steps": [
                    {"about": s.about, "passed": s.passed, "message": s.words, "lines": lines}
                    for s, lines in cited
                ],
                "remedies": [_remedy_json(way) for way in ways],
            }
        )
    else:
        text = _steps_text(cited)
        if refusal is None:
            text.append("Allowed", "bold green")
        else:
            text.append(printable(refusal.message, 2000), "bold red").append(_remedies_text(ways))
            remaining = ways[0].remaining if ways else refusal
            if remaining and (hint := _BEYOND_RULES.get(remaining.code)):
                argument = printable(next(iter(remaining.arguments), ""), 255)
                text.append("\n\n" + hint.format(argument=argument))
        out.print(text)
    # An answer that ignored an address could be taken to allow it.
    for name in sorted(arguments.keys() - dict(entry.addresses).keys()) if entry else ():
        note = f"The argument {quoted(name)} was not checked: {CATALOG} does not bind it."
        errors.print(note, style="yellow")
    raise typer.Exit(1 if refusal else 0)


def _catalog_line(folder: "ParsedPolicy", kind: Kind, name: str) -> Citation:
    file = TomlFile(CATALOG, folder.texts[CATALOG])
    line = file.locate((f"{kind}s", name))
    return Citation(source=CATALOG, line=line, text=shown(file.lines[line - 1].strip()))


def _steps_text(cited: list[tuple["Finding", list[Citation]]]) -> Text:
    text = Text()
    for step, lines in cited:
        text.append(*(("yes  ", "green") if step.passed else ("no   ", "bold red")))
        text.append(printable(step.words, 2000) + "\n").append(citation_lines(lines, 7))
    return text.append("\n")


def _remedies_text(ways: list["Remedy"]) -> Text:
    text = Text()
    for number, way in enumerate(ways):
        text.append("\n\nOr add:" if number else "\n\nTo allow it, add:")
        for rule in way.rules:
            text.append(f"\n  {FILES[model_of(rule)]}", "cyan")
            text.append(f"  {printable(write_rule(rule), 2000)}", "green")
        also = [f"opens {counted(way.other_entries, 'other tool')}"] if way.other_entries else []
        also += [f"affects {counted(way.other_people, 'other member')}"] if way.other_people else []
        if also:
            text.append(f"\n  This also {' and '.join(also)}.", "yellow")
    return text


def _remedy_json(way: "Remedy") -> dict[str, object]:
    return {
        "lines": [{"file": FILES[model_of(rule)], "text": write_rule(rule)} for rule in way.rules],
        "sufficient": way.sufficient,
        "other_tools": way.other_entries,
        "other_members": way.other_people,
    }
