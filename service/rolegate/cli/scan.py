"""`rolegate scan`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rolegate.cli.shared import options, upstreams
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.output import out, print_json, print_table
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.model import names
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Error

Against = Annotated[
    Path | None,
    flag(
        "--against",
        "Report how this catalog, or policy folder, differs from the server.",
        metavar="PATH",
    ),
]
Prefix = Annotated[
    str | None,
    flag("--prefix", "Draft NAME:read and NAME:write. Default: the server's.", metavar="NAME"),
]
TrustHints = Annotated[
    bool,
    flag("--unsafe-trust-hints", "Draft the tools that call themselves read-only as reading."),
]


def scan(
    command: upstreams.Command = None,
    upstream: upstreams.UpstreamUrl = None,
    against: Against = None,
    prefix: Prefix = None,
    unsafe_trust_hints: TrustHints = False,
    unsafe_plaintext: options.UnsafePlaintext = False,
    json: options.Json = False,
) -> None:
    """Draft a catalog for an MCP server, or report how one has drifted from it."""
    source = upstreams.source(command, upstream, unsafe_plaintext)
    from rolegate.cli.reports.catalog_draft import draft, drift, entries
    from rolegate.mcp.proxy.survey import survey

    if prefix is not None:
        names.name(f"{names.name(prefix, '--prefix')}:write", "permission")
    catalog = _read(against) if against else None
    offering = upstreams.run(survey(source))
    served = entries(offering)

    if catalog is None:
        if not served:
            raise Error("the server lists no tools, prompts or resources")
        prefix = prefix or "-".join(re.findall(r"[a-z0-9]+", offering.name.lower()))[:40] or "mcp"
        text = draft(served, prefix, trust_hints=unsafe_trust_hints)
        if json:
            print_json({"catalog": text, "entries": [asdict(entry) for entry in served]})
        else:
            print(text, end="")
        return

    found = drift(served, catalog)
    if json:
        print_json({"drift": [asdict(difference) for difference in found]})
    elif found:
        rows = ((d.code, d.kind, d.name, d.message) for d in found)
        print_table(("DRIFT", "KIND", "NAME", "MEANING"), rows)
    else:
        out.print("The catalog matches the server.")
    raise typer.Exit(1 if found else 0)


def _read(path: Path) -> Catalog:
    file = path / CATALOG if path.is_dir() else path
    try:
        return read_catalog(file.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise Error(f"{file} is not UTF-8") from None
