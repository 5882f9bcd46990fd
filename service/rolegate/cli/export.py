"""`rolegate export`."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated

import typer

from rolegate.cli.shared.options import (
    DEFAULT_STATE,
    Database,
    Json,
    State,
    TargetFolder,
    database_url,
    flag,
)
from rolegate.cli.shared.output import errors, out, print_json, print_problems, working
from rolegate.common.text import printable
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.export_file import EXPORTED, write_exported
from rolegate.formats.rule_file import FILES, write_rules
from rolegate.formats.switches import without_notes
from rolegate.model.problems import errors_in
from rolegate.model.wording import counted


def export(
    folder: TargetFolder,
    database: Database = None,
    state: State = DEFAULT_STATE,
    force: Annotated[bool, flag("--force", "Overwrite the policy files in DIR.")] = False,
    json: Json = False,
) -> None:
    """Keep exported.toml with the other files. `apply` uses it to tell your edits from changes made
    in the database after the export.

    The database keeps neither CSV comments nor expectations.toml, so an export has neither.
    """
    from rolegate.cli.shared.sources import read_database
    from rolegate.store.files.folder import required_files
    from rolegate.store.files.writer import write_folder
    from rolegate.store.sql.stored_policy import exported_at

    stored = read_database(database_url(database, state))
    invalid = errors_in(stored.problems)
    with working("Writing the folder"):
        rules = stored.valid_rules()
        texts = {CATALOG: without_notes(stored.texts[CATALOG])}
        texts |= {name: write_rules(model, rules) for model, name in FILES.items()}
        # An empty optional file is written only to clear the grants in an earlier export's.
        for name in texts.keys() - required_files(stored.catalog):
            if not (texts[name] or (folder / name).exists()):
                del texts[name]
        # This file is written last, so that a crash cannot leave old rules with a new revision.
        texts[EXPORTED] = write_exported(
            exported_at(stored.revision, stored.stamp, stored.identity), datetime.now(UTC)
        )
        write_folder(folder, texts, overwrite=force, otherwise="--force overwrites them")
    if json:
        report = {"files": list(texts), "rules": len(rules), "revision": stored.revision}
        print_json(report | {"problems": [asdict(problem) for problem in invalid]})
    else:
        out.print(printable(f"Wrote {counted(len(rules), 'rule')} in {folder}.", 2000))
        if invalid:
            errors.print("These grant nothing, and invalid rows were left out:", style="bold")
            print_problems(invalid, err=True)
    raise typer.Exit(1 if invalid else 0)
