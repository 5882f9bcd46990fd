"""Formats what `apply` will do, and why it stops, as text and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict

from rich.text import Text

from rolegate.analysis.credential_diff import CredentialDiff, Named
from rolegate.analysis.diff import Diff
from rolegate.analysis.shared_change import ObjectionKind
from rolegate.cli.reports import diff_report
from rolegate.cli.reports.problems import rules_as_json
from rolegate.common.text import printable
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.rule_file import write_rule
from rolegate.model.names import quoted
from rolegate.model.wording import counted, some_of
from rolegate.store.sql.planning import Plan

_MOST_LINES = 100
_MOST_NAMES = 5
_OBJECTIONS: dict[ObjectionKind, tuple[str, str]] = {
    "undone": (
        "Conflicts between the folder and the database",
        "Make the two agree, by an edit or a command, or work from a new `rolegate export`.\n"
        "Or settle all of these with --prefer database or --prefer folder.",
    ),
    "broken": (
        "Lines that this would break",
        "Keep what they need, list a permission under [renamed], or change these lines first.",
    ),
    "revived": (
        "Workspaces' idle lines that this would put into effect",
        "Delete these rows first, or use another name.",
    ),
    "reinterpreted": (
        "Workspaces' lines that would mean something else",
        "Change these lines first.",
    ),
    "reused": ("Old permission names that would mean something else", ""),
    "merged": (
        "Permissions that this would merge",
        "Every role, key and app that has one would get both, and that cannot be taken back.",
    ),
    "ownerless": ("Workspaces that this would leave without an owner", "Give them one first."),
    "deleted": (
        "Customers' workspaces that this would remove",
        "To end one, with its keys and app access, use `rolegate workspaces delete`.",
    ),
}


def as_text(plan: Plan, found: Diff, credentials: CredentialDiff, everything: bool) -> Text:
    if plan.empty:
        kept = _kept_text(plan, everything)
        return kept.append(
            "Nothing to apply." if kept else "The database already holds this policy."
        )
    renames = [
        f"{c.role} becomes {c.new_name} in {c.workspace}" for c in plan.clashes if plan.shared_only
    ]
    text = _kept_text(plan, everything)
    for title, sign, colour, lines in (
        ("Rules to add", "+ ", "green", [write_rule(rule) for rule in plan.added]),
        ("Rules to remove", "- ", "red", [write_rule(rule) for rule in plan.removed]),
        ("Invalid rows to delete", "- ", "red", [f"{p.text}  ({p})" for p in plan.invalid_rows]),
        ("Workspaces' roles to rename", "", "yellow", renames),
    ):
        if lines:
            text.append(_section(title, [sign + line for line in lines], colour, everything))
            text.append("\n")
    if plan.catalog_changed:
        text.append(f"{CATALOG} will be {'replaced' if plan.before else 'stored'}.\n\n", "bold")
    text.append(diff_report.as_text(found, everything))
    for verb, some in (("gain", credentials.gaining), ("lose", credentials.losing)):
        if some:
            words = [f"{kind} {name} of {user}" for kind, user, name in sorted(some)]
            named = some_of([printable(w, 600) for w in words], None if everything else _MOST_NAMES)
            text.append(f"\n{_counted(some)} {verb} access: ", "bold").append(named)
    if credentials.held:
        text.append(f"\n{_counted(credentials.held)} go on hold. ", "bold")
        text.append("If their owners come back, `rolegate credentials restore` ends that.")
    return text


def _kept_text(plan: Plan, everything: bool) -> Text:
    added, removed, catalog = plan.kept
    lines = [f"{CATALOG}  (changed in the database)"] * catalog
    lines += (f"{write_rule(rule)}  (stays removed)" for rule in removed)
    lines += (f"{write_rule(rule)}  (stays, though the folder lacks it)" for rule in added)
    if not lines:
        return Text()
    title = "Changes made in the database that stand"
    return _section(title, lines, "yellow", everything).append("\n")


def _counted(credentials: set[Named]) -> str:
    keys = sum(credential.kind == "key" for credential in credentials)
    return f"{counted(keys, 'key')} and {counted(len(credentials) - keys, 'app')}"


def removal_warning(workspaces: Sequence[str]) -> Text:
    named = some_of([*map(quoted, workspaces)], _MOST_NAMES)
    return Text(
        f"This removes {counted(len(workspaces), 'whole workspace')}: {named}.\n"
        "--shared-only applies the catalog and the shared roles, and keeps every workspace.",
        "bold red",
    )


def clashes_text(plan: Plan, everything: bool) -> Text:
    lines = [
        f"{quoted(c.role)} of {quoted(c.workspace)} clashes with the shared {quoted(c.shared_role)}"
        for c in plan.clashes
    ]
    advice = (
        "Give the shared role another name, or pass --rename-clashes to rename the workspaces'."
        if plan.shared_only
        else "Rename one of the two in the folder, or apply with --shared-only --rename-clashes."
    )
    title = "Workspaces' roles with the name of a new shared role"
    return _section(title, lines, "red", everything).append(advice)


def objections_text(plan: Plan, everything: bool) -> Text:
    sections = []
    for kind, (title, advice) in _OBJECTIONS.items():
        if lines := [f"{o.text}  ({o.reason})" for o in plan.objections if o.kind == kind]:
            sections.append(_section(title, lines, "red", everything).append(advice))
    return Text("\n\n").join(sections)


def _section(title: str, lines: Sequence[str], colour: str, everything: bool) -> Text:
    shown = lines if everything else lines[:_MOST_LINES]
    text = Text().append(f"{title} ({len(lines):,})\n", "bold")
    text.append("".join(f"  {printable(line, 2000)}\n" for line in shown), colour)
    if hidden := len(lines) - len(shown):
        text.append(f"  and {hidden:,} more, which --all shows\n")
    return text


def as_json(plan: Plan, found: Diff, credentials: CredentialDiff) -> dict[str, object]:
    return {
        "added": rules_as_json(plan.added),
        "removed": rules_as_json(plan.removed),
        "invalid_rows": [asdict(problem) for problem in plan.invalid_rows],
        "catalog_changed": plan.catalog_changed,
        "kept": {
            "added": rules_as_json(plan.kept.added),
            "removed": rules_as_json(plan.kept.removed),
            "catalog_changed": plan.kept.catalog,
        },
        "kept_disabled": [
            name._asdict() | {"reason": reason} for name, reason in plan.kept_disabled.items()
        ],
        "removed_workspaces": plan.removed_workspaces(),
        "clashes": [clash._asdict() for clash in plan.clashes],
        "objections": [objection._asdict() for objection in plan.objections],
        "credentials": {
            f"{kind}s": {
                "gain": sum(named.kind == kind for named in credentials.gaining),
                "lose": sum(named.kind == kind for named in credentials.losing),
                "hold": sum(named.kind == kind for named in credentials.held),
            }
            for kind in ("key", "app")
        },
        "diff": diff_report.as_json(found),
    }
