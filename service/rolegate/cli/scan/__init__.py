"""`rolegate scan`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from rolegate.cli.shared import options, upstreams
from rolegate.cli.shared.gateway_scan import ScanFlags
from rolegate.cli.shared.options import flag, with_flag_groups
from rolegate.cli.shared.output import print_json
from rolegate.formats.catalog_file import CATALOG
from rolegate.model import names
from rolegate.model.errors import Error
from rolegate.store.files.writer import write_folder

Against = Annotated[
    Path | None,
    flag(
        "--against PATH",
        "Report how this catalog, policy folder or gateway.toml differs from the server.",
    ),
]
Into = Annotated[
    Path | None, flag("--into DIR", "With --name: add the draft to this policy folder's catalog.")
]
Prefix = Annotated[
    str | None,
    flag(
        "--prefix NAME",
        "Call the draft's permissions NAME:read and NAME:write. Default: --name, or the "
        "server's own name.",
    ),
]
TrustHints = Annotated[
    bool,
    flag(
        "--unsafe-trust-hints",
        "Require only the read permission for tools that claim to be read-only.",
    ),
]


@with_flag_groups
def scan(
    upstream: upstreams.UpstreamFlags,
    gateway: ScanFlags,
    into: Into = None,
    against: Against = None,
    prefix: Prefix = None,
    unsafe_trust_hints: TrustHints = False,
    unsafe_plaintext: options.UnsafePlaintext = False,
    json: options.Json = False,
) -> None:
    """It starts the server and lists its tools, prompts and resources, but calls none of them.

    In the draft, tools require PREFIX:write, and prompts and resources require PREFIX:read.
    Comments suggest which arguments hold senders, recipients, paths, URLs, names, amounts and flags
    such as force, and the type of each. They also point out what would stay unchecked. A suggestion
    checks nothing until you uncomment it. Scan can miss an argument, so read each schema too.

    --into keeps the catalog's entries and comments. The first time, it adds the two permissions,
    which only a role with * holds. If the catalog already has either one, new entries are added as
    comments for you to review.

    --against exits 1 on any difference, even in a disabled entry. With --name, it compares only
    that server's entries. It reports these codes:

    \b
    uncatalogued      The server has it, and the catalog does not.
    not_served        The catalog has it, and the server does not.
    argument_gone     The catalog binds an argument that the schema lacks.
                      If that was renamed, the new one goes unchecked.
    argument_unbound  An argument looks like an object, but is not bound.
                      Bind it, or write `# Not bound: "cc?"` in the entry.
                      Without [objects], only senders are reported. Amounts
                      and flags are reported once a kind exists for them.
    writes            The tool says that it writes, but it is public or
                      needs only read_only permissions.
    partial           The server gave only part of a list.
    lock_differs      A definition is not as a gateway's lock has it.
    unlocked          The gateway's lock does not cover the server.
    not_scanned       One of the gateway's servers could not be read.

    --against gateway.toml needs no COMMAND, and compares each of the gateway's servers with its
    catalog and its lock. Given a gateway's policy folder and --name, it reads the lock too.

    If rolegate already guards the server, let scan start it, and it lists everything. At a URL, it
    lists only what the token may use.
    """
    upstreams.require_sdk()
    from rolegate.cli.scan.against import compare
    from rolegate.cli.scan.catalog_draft import Drafter, catalog_text, merge, print_merged
    from rolegate.cli.scan.catalog_drift import SEE_ALL
    from rolegate.cli.scan.listing import entries
    from rolegate.mcp.proxy.upstream.inventory import read_inventory

    if prefix is not None:
        names.name(f"{names.name(prefix, '--prefix')}:write", "permission")
    if into and (against or not upstream.name):
        raise Error("--into needs --name, and does not go with --against")
    if against:
        differs = compare(against, upstream, gateway, plaintext=unsafe_plaintext, json=json)
        raise typer.Exit(1 if differs else 0)
    source, name = upstream.settings(plaintext=unsafe_plaintext), upstream.name
    offering = upstreams.run(read_inventory(source, for_lock=False), name)
    listed = entries(offering, name)
    if offering.partial:
        raise Error(f"the server listed only some of its {min(offering.partial)}; {SEE_ALL}")
    if not listed:
        raise Error("the server lists no tools, prompts or resources")
    prefix = prefix or name or "-".join(re.findall(r"[a-z0-9]+", offering.name.lower()))[:40]
    prefix = prefix or "mcp"

    if into:
        before = catalog_text(into) if (into / CATALOG).exists() else None
        merged = merge(before, listed, prefix, trust_hints=unsafe_trust_hints)
        if merged.text != before:
            write_folder(into, {CATALOG: merged.text}, overwrite=True, otherwise="")
        print_merged(merged, into / CATALOG, json)
        return
    text = Drafter(prefix, unsafe_trust_hints).catalog(listed)
    if json:
        print_json({"catalog": text, "entries": [entry.report() for entry in listed]})
    else:
        print(text, end="")
