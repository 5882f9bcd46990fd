"""`rolegate init`."""

import shlex

from rolegate.cli.shared.options import (
    Json,
    TargetFolder,
)
from rolegate.cli.shared.output import out, print_json
from rolegate.common.text import printable


def init(folder: TargetFolder, json: Json = False) -> None:
    from rolegate.formats.expectations_file import EXPECTATIONS
    from rolegate.store.files.folder import POLICY_FILES, read_text
    from rolegate.store.files.writer import write_folder
    from rolegate.store.shipped import SHIPPED

    texts = {name: read_text(SHIPPED / name) for name in (*POLICY_FILES, EXPECTATIONS)}
    write_folder(folder, texts, overwrite=False, otherwise="name another folder")
    if json:
        print_json({"files": list(texts)})
        return
    path = printable(shlex.quote(str(folder)), 2000)
    out.print(f"Wrote {', '.join(texts)} in {path}.")
    out.print("Its tools and people are examples: put your own in their place. Then:")
    for command in ("validate", "test", "serve"):
        out.print(f"  rolegate {command} --policies {path}", style="cyan")
