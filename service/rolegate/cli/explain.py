"""`rolegate explain`."""

import shlex
from collections.abc import Iterator
from json import dumps
from typing import Annotated

import typer
from rich.text import Text

from rolegate.analysis.explain import Finding
from rolegate.analysis.explain import explain as findings_of
from rolegate.analysis.remedies import Remedy, remedies
from rolegate.app.messages import read_caller
from rolegate.cli.shared import policies
from rolegate.cli.shared.call_flags import CallerFlags, CallFlags
from rolegate.cli.shared.options import Json, with_flag_groups
from rolegate.cli.shared.output import errors, out, print_json, working
from rolegate.cli.shared.policies import AccessSource, Citation, citation_lines, cite
from rolegate.common.selectors import Tree, parse
from rolegate.common.text import printable
from rolegate.decision.decide import decide
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.lines import shown
from rolegate.formats.rule_file import FILES, write_rule
from rolegate.formats.toml_file import TomlFile
from rolegate.model.catalog import Kind
from rolegate.model.decision import Decision, Refusal, UseStep
from rolegate.model.logged_call import read_arguments
from rolegate.model.names import quoted
from rolegate.model.request import Request
from rolegate.model.rules import model_of
from rolegate.model.wording import counted, some_of
from rolegate.store.parsed_policy import ParsedPolicy

_BEYOND_RULES = {
    "suspended": "No rule can allow this until every suspension above is lifted.",
    "unknown_tool": f"No rule can allow this until {CATALOG} has an entry for it.",
    "tool_disabled": f"No rule can allow this while {CATALOG} has it disabled.",
    "missing_scope": "The credential's scopes must include the permission: no line can give that.",
    "address_required": "The call must name its address, as in --arg {argument}=ADDRESS.",
    "invalid_address": "The call must give exactly one address in each value.",
    "object_required": "The call must name its object, as in --arguments {example}.",
    "confirmation_required": "The person must agree to the call, which --confirmed stands for.",
    "approval_required": "A second person must approve the call, which --approved stands for.",
}


@with_flag_groups
def explain(
    *,
    user: Annotated[str, typer.Argument(metavar="USER")],
    workspace: Annotated[str, typer.Argument(metavar="WORKSPACE")],
    tool: Annotated[str, typer.Argument(metavar="TOOL")],
    call: CallFlags,
    who: CallerFlags,
    source: AccessSource,
    json: Json = False,
) -> None:
    caller, given = read_caller(who.message(user)), call.arguments()
    request = Request(caller, workspace, tool, given, kind=call.kind, selectors=None)
    request.drops_empty = True  # as the guard and the proxy do
    request.confirmed, request.approved = call.confirmed, call.approved
    folder = source.read()
    policy = source.policy(folder)
    with working("Deciding"):
        decision = decide(policy, request, traced=True)
        refusal, entry = decision.refusal, decision.entry
        in_catalog = [_catalog_line(folder, call.kind, entry.name)] if entry else []
        cited = [
            (step, in_catalog if step.about == "catalog" else cite(folder, step.rules))
            for step in dict.fromkeys(findings_of(policy, decision))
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
            if remaining and remaining.code in _BEYOND_RULES:
                text.append("\n\n" + printable(_hint(decision, remaining), 2000))
        out.print(text)
    # Warn about unchecked arguments, or "Allowed" could seem to cover their values.
    for name in sorted(set(_unbound(read_arguments(entry), given))) if entry else ():
        as_a_name = entry is not None and name in entry.selectors
        why = "a selector is not an argument's name" if as_a_name else f"{CATALOG} does not bind it"
        errors.print(f"The argument {quoted(name)} was not checked: {why}.", style="yellow")
    raise typer.Exit(1 if refusal else 0)


def _unbound(tree: Tree, value: object, above: str = "") -> Iterator[str]:
    """Yields the path of each argument that the catalog does not bind, such as "files[].name"."""
    if isinstance(value, list):
        for item in value:
            yield from _unbound(tree, item, above.removesuffix(".") + "[].")
    elif isinstance(value, dict) and (tree.below or not above):
        for key in value.keys() - tree.twins(value):
            below = tree.below.get(key)
            yield from _unbound(below, value[key], f"{above}{key}.") if below else [above + key]


def _hint(decision: Decision, remaining: Refusal) -> str:
    """Returns advice for a refusal that no new rule can lift, with the flag to add if any."""
    uses = (step.use for step in decision.trace if isinstance(step, UseStep))
    absent = next((use for use in uses if use.selected and use.flaw == "absent"), None)
    example: object = absent and absent.kind.upper()
    for key, _, lists in reversed((absent and parse(str(absent.argument))) or ()):
        for _ in range(lists):
            example = [example]
        example = {key: example}
    return _BEYOND_RULES[remaining.code].format(
        argument=next(iter(remaining.arguments), ""),
        example=shlex.quote(dumps(example, ensure_ascii=False)),
    )


def _catalog_line(folder: ParsedPolicy, kind: Kind, name: str) -> Citation:
    file = TomlFile(CATALOG, folder.texts[CATALOG])
    line = file.locate((f"{kind}s", name))
    return Citation(source=CATALOG, line=line, text=shown(file.lines[line - 1].strip()))


def _steps_text(cited: list[tuple[Finding, list[Citation]]]) -> Text:
    text = Text()
    for step, lines in cited:
        text.append(*(("yes  ", "green") if step.passed else ("no   ", "bold red")))
        text.append(printable(step.words, 2000) + "\n").append(citation_lines(lines, 7))
    return text.append("\n")


def _remedies_text(ways: list[Remedy]) -> Text:
    text = Text()
    for number, way in enumerate(ways):
        text.append("\n\nOr add:" if number else "\n\nTo allow it, add:")
        for rule in way.rules:
            text.append(f"\n  {FILES[model_of(rule)]}", "cyan")
            text.append(f"  {printable(write_rule(rule), 2000)}", "green")
        also = [f"opens {counted(way.other_entries, 'other tool')}"] if way.other_entries else []
        others = [counted(way.other_people, "other member")] if way.other_people else []
        others += [f"everyone in {counted(way.groups, 'group')}"] if way.groups else []
        also += [f"affects {' and '.join(others)}"] if others else []
        also += (
            [f"brings {counted(way.role_grants, 'grant')} with the role"] if way.role_grants else []
        )
        if also:
            text.append(f"\n  This also {' and '.join(also)}.", "yellow")
        if wide := some_of(way.wide_patterns, 3):
            text.append(f"\n  No line can name just the value, so this grants {wide}.", "yellow")
    return text


def _remedy_json(way: Remedy) -> dict[str, object]:
    return {
        "lines": policies.rules_as_json(way.rules),
        "sufficient": way.sufficient,
        "other_tools": way.other_entries,
        "other_members": way.other_people,
        "groups": way.groups,
        "wide_patterns": way.wide_patterns,
        "role_grants": way.role_grants,
    }
