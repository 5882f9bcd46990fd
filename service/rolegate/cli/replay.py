"""`rolegate replay`."""

import sys
from contextlib import nullcontext
from functools import partial
from json import dump
from pathlib import Path
from typing import Annotated

import typer

from rolegate.cli.reports.problems import policy_of
from rolegate.cli.shared.options import Database, Everything, Json, Policies
from rolegate.cli.shared.output import out, working
from rolegate.model.errors import Error


def replay(
    context: typer.Context,
    log: Annotated[
        str,
        typer.Argument(
            help="The file that --decision-log wrote, or - for standard input.", metavar="LOG"
        ),
    ],
    policies: Policies = None,
    database: Database = None,
    everything: Everything = False,
    json: Json = False,
) -> None:
    """Exits 1 if any differs. Exits 2 if none differs, but the log has too little to decide some
    calls.

    Each call is decided as of the time when it was made. Checks with the same user, tool and
    call_id count as one call, which ends at its first refusal. Lines that are not decisions are
    skipped and counted.

    The report says "Cannot tell" if a verdict depends on something that the log lacks, such as an
    argument that only the new catalog binds. To avoid that, bind the arguments before the dry run
    that writes the log.
    """
    from rolegate.analysis import replay as analysis
    from rolegate.cli.reports import replay_report
    from rolegate.cli.shared.sources import read_source
    from rolegate.formats.log_entries import LogReader

    reader = LogReader()
    with nullcontext(sys.stdin.buffer) if log == "-" else Path(log).open("rb") as file:
        policy = policy_of(read_source(context, policies, database))
        with working("Replaying"):
            found = analysis.replay(policy, reader.calls(iter(partial(file.read, 2**16), b"")))
    skipped = replay_report.skipped_words(reader.skipped)
    if not found.counts:
        raise Error(
            f"{'the input' if log == '-' else log} has no decision to replay"
            f"{skipped and f', only {skipped}'}; give what --decision-log wrote, "
            "uncompressed, in UTF-8 or with a BOM"
        )
    if json:
        # Escape all but ASCII, so that logged text cannot control the terminal.
        dump(replay_report.as_json(found, reader.skipped), sys.stdout, indent=2)
        print()
    else:
        for text in replay_report.as_text(found, policy.catalog, everything):
            out.print(text)
        if skipped:
            out.print(f"Skipped {skipped}.", style="yellow")
    raise typer.Exit(1 if found.different else 2 if found.counts["cannot_tell"] else 0)
