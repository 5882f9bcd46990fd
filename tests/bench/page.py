"""Writes the tables of docs/reference/performance.md.

Each table stands between `<!-- bench:NAME -->` and `<!-- /bench -->` on that page. The page shows
a selection of a run's figures. report.py writes them all, with their targets.
"""

import re

from tests.bench import forms
from tests.bench.lab import SERVERS, Scale
from tests.bench.report import number, set_up, table
from tests.bench.targets import WAYS
from tests.support.processes import ROOT

PAGE = ROOT / "docs/reference/performance.md"
DECISIONS = "decisions"
ALONE = {DECISIONS, "forms"}  # the sections whose tables can be refreshed by themselves

# Figures are named "section server field". Each of these is compared as its target says.
_HEADLINE = {
    "lone engine-rich p50": ("Latency of a check in process", "OPA over HTTP"),
    "lone http-rich p50": ("Latency of a check over HTTP", "OPA over HTTP"),
    "lone http-rich cpu": ("CPU for a check over HTTP", "OPA over HTTP"),
    "batches files cpu": ("CPU for a check in a gRPC batch of 100", "OPA's batches"),
    "rich-memory files-rich megabytes": ("Memory", "OPA"),
    "tokens files-rich key_cpu": ("CPU for a check with a key, SQLite", "With a user id"),
    "tokens-32 files-rich key_cpu": ("The same, 32 at a time", "With a user id"),
    "tokens postgresql-rich key_cpu": ("CPU for a check with a key, PostgreSQL", "With a user id"),
    "tokens-32 postgresql-rich key_cpu": ("The same, 32 at a time", "With a user id"),
    "mcp protect-rich p50": ("Latency of an MCP tool call with `protect`", "Unguarded"),
    "mcp proxy-rich p50": ("Latency of an MCP tool call through the proxy", "Unguarded"),
}
_GRPC_COLUMNS = {
    "checks cpu": "Check, 32 at a time",
    "unary cpu": "Unary check, 32 at a time",
    "lists cpu": "Tool list, 32 at a time",
    "latency cpu": "Single check",
    "latency p50": "Latency of a single check",
}
_GRPC_ROWS = ("files", "sqlite", "postgresql", "opa", "opa-tuned", "cerbos", "pycasbin", "nothing")
_SCALING = {
    "size files cpu": "CPU for a check in a batch of 100, µs",
    "edit files load_ms": "Loading the policy files, ms",
    "edit files member_ms": "Delay after editing a member in a file, ms",
    "edit files catalog_ms": "Delay after editing a tool in the catalog, ms",
    "edit files shared_ms": "Delay after adding a shared role in a file, ms",
    "change sqlite extra_ms": "Delay after changing a member in SQLite, ms",
    "change postgresql extra_ms": "Delay after changing a member in PostgreSQL, ms",
}


def write(parts):
    """Replaces the page's tables with `parts`, which maps each table's name to its text."""
    text = PAGE.read_text()
    for name, part in parts.items():
        place = re.search(rf"<!-- bench:{name} -->\n(.*?)<!-- /bench -->", text, re.DOTALL)
        if not place:
            raise LookupError(f"{PAGE} has no place for the table {name}")
        text = text[: place.start(1)] + part + text[place.end(1) :]
    PAGE.write_text(text)


def headline(results):
    """Returns the first table: rolegate's figure, the one it is compared with, and their ratio."""
    rows, medians = [], results["medians"]
    for figure, (title, other) in _HEADLINE.items():
        target = next(target for target in results["targets"] if target["figure"] == figure)
        if found := target["found"]:
            unit = "MB" if figure.endswith("megabytes") else "µs"
            ours, theirs = (f"{number(medians[n])} {unit}" for n in (figure, target["against"]))
            ratio = 1 / found["value"] if target["cheaper"] else found["value"]
            rows.append([title, other, ours, theirs, f"{ratio:.2f}"])
    head = ["Measure", "Baseline", "rolegate", "Baseline's figure", "Ratio"]
    return f"{table(head, rows, left=2)}\n{set_up(results)}"


def details(results):
    """Returns the other tables, by name, for a whole run or for sections of `ALONE`."""
    own = {DECISIONS: _decision_log, "forms": _forms}
    parts = {name: write(results) for name, write in own.items() if name in results["samples"]}
    if results["samples"].keys() - ALONE:
        parts |= {"grpc": _grpc(results), "groups": _groups(results), "scaling": _scaling(results)}
    return parts


def _grpc(results):
    def row(label, server, prefix=""):
        pairs = map(str.split, _GRPC_COLUMNS)
        found = (results["medians"].get(f"{s} {server} {prefix}{field}") for s, field in pairs)
        return [label, *("" if value is None else number(value) for value in found)]

    rows = []
    for server in _GRPC_ROWS:
        rows.append(row(SERVERS[server], server))
        if server == "postgresql":
            rows.append(row("plus PostgreSQL's own CPU", server, "database_"))
    return f"{table(['Server', *_GRPC_COLUMNS.values()], rows)}\n{set_up(results)}"


def _forms(results):
    rows = [
        [words, *(number(results["medians"][f"forms files {form}_{n}"]) for n in forms.SIZES)]
        for form, words in forms.FORMS.items()
    ]
    return table(["CPU for a check, µs", *(f"With {n:,}" for n in forms.SIZES)], rows)


def _groups(results):
    plain, groups, grants = (
        number(results["medians"][f"groups files {field}_cpu"])
        for field in ("plain", "groups", "grants")
    )
    return (
        f"With 32 at a time, a check with 50 asserted groups and two objects takes {groups} µs of "
        f"CPU, and one with neither\ntakes {plain} µs. With 100 times as many grants in the policy,"
        f" the first takes {grants} µs.\n"
    )


def _scaling(results):
    scale, rows = Scale(**results["scale"]), []
    for figure, title in _SCALING.items():
        section, server, field = figure.split()
        found = (results["medians"].get(f"{section} {server}{s} {field}") for s in ("", "-large"))
        rows.append([title, *("" if value is None else number(value) for value in found)])
    sizes = (f"{size:,} workspaces" for size in (scale.workspaces, scale.size("large")))
    return table(["Measure", *sizes], rows)


def _decision_log(results):
    found = {target["figure"]: target["found"] for target in results["targets"]}
    rows, servers = [], results["samples"][DECISIONS]
    for server in servers:
        for way, words in WAYS.items():
            name = f"{DECISIONS} {server} {way}"
            times = [number(results["medians"][f"{name}_{state}"]) for state in ("off", "on")]
            ratios = [found.get(f"{name}_{field}") for field in ("on", "on_all")]
            cells = [f"{ratio['value']:.2f}" if ratio else "" for ratio in ratios]
            rows.append([SERVERS[server], words, *times, *cells])
    head = ["Server", "Checks", "Log off, µs", "Log on, µs", "Ratio", "Ratio with PostgreSQL's CPU"]
    kept = max(sample["rows"] for rounds in servers.values() for sample in rounds)
    return (
        f"{table(head, rows, left=2)}\nThe log grew to {kept:,} rows over "
        f"{results['scale']['rounds']} rounds, on {results['machine']}.\n"
    )
