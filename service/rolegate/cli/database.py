"""`rolegate export` and `rolegate migrate`."""

from datetime import UTC, datetime

import typer

from rolegate.cli.shared.options import Json, OverwriteFiles, TargetFolder, with_flag_groups
from rolegate.cli.shared.output import errors, out, print_json, print_problems, say, working
from rolegate.cli.shared.policies import DatabaseFlags, read_database
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.export_file import EXPORTED, write_exported
from rolegate.formats.rule_file import FILES, write_rules
from rolegate.formats.switches import without_notes
from rolegate.model.errors import Error
from rolegate.model.problems import errors_in
from rolegate.model.wording import counted
from rolegate.store import migrations
from rolegate.store.files.folder import required_files
from rolegate.store.files.writer import write_folder
from rolegate.store.sql import database as sql
from rolegate.store.sql.stored_policy import exported_at


@with_flag_groups
def export(
    folder: TargetFolder, database: DatabaseFlags, force: OverwriteFiles = False, json: Json = False
) -> None:
    """Keep exported.toml with the other files. `apply` uses it to tell your edits from changes made
    in the database after the export.

    The database keeps neither CSV comments nor expectations.toml, so an export has neither.
    """
    stored = read_database(database.url())
    invalid = errors_in(stored.problems)
    with working("Writing the folder"):
        rules = stored.valid_rules()
        texts = {CATALOG: without_notes(stored.texts[CATALOG])}
        texts |= {name: write_rules(model, rules) for model, name in FILES.items()}
        # An empty optional file is written only to replace one that an earlier export left.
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
        print_json(report | {"problems": invalid})
    else:
        say(f"Wrote {counted(len(rules), 'rule')} in {folder}.")
        if invalid:
            errors.print("These grant nothing, and invalid rows were left out:", style="bold")
            print_problems(invalid, err=True)
    raise typer.Exit(1 if invalid else 0)


@with_flag_groups
def migrate(database: DatabaseFlags) -> None:
    """`rolegate serve` does this when it starts, so you need this command only to use a database
    that no service of this release has opened yet.

    Back the database up first, since a migration cannot be undone. Replicas of an older release
    may be unable to make changes afterwards.
    """
    with working("Migrating the database"), sql.Database(database.url()) as opened:
        if opened.is_sqlite and not opened.file.exists():
            raise Error(f"there is no database at {opened.file}")
        with opened.reading() as connection:
            was_current = migrations.is_current(connection)
        opened.migrate()
    out.print("The database is already up to date." if was_current else "Migrated the database.")
