"""`rolegate init`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from rolegate.cli.shared.options import Json, TargetFolder, flag
from rolegate.cli.shared.output import out, print_json
from rolegate.common.text import printable

_STARTER = Path(__file__).with_name("starter")

Example = Annotated[
    Literal["mail"] | None,
    flag("--example", "Write this larger example instead. The manual uses the mail example."),
]


def init(folder: TargetFolder, example: Example = None, json: Json = False) -> None:
    """The starter has three tools, three roles and one workspace. Replace them with your own."""
    from rolegate.formats.expectations_file import EXPECTATIONS
    from rolegate.store.files.folder import POLICY_FILES, REQUIRED_FILES, read_text
    from rolegate.store.files.writer import write_folder
    from rolegate.store.shipped import SHIPPED

    if example == "mail":
        source, files = SHIPPED, [*POLICY_FILES, EXPECTATIONS]
        commands = ["validate", "test", "serve"]
    else:
        source, files = _STARTER, [*REQUIRED_FILES, EXPECTATIONS]
        checks = ["check bob acme edit_document", "explain carol acme edit_document"]
        commands = [*checks, "validate", "test", "serve"]
    texts = {name: read_text(source / name) for name in files}
    write_folder(folder, texts, overwrite=False, otherwise="name another folder")
    if json:
        print_json({"files": files})
        return
    path = printable(shlex.quote(str(folder)), 2000)
    out.print(f"Wrote {', '.join(files)} in {path}.")
    if example:
        out.print("Its tools and people are examples: put your own in their place. Then:")
    else:
        out.print("Try these commands, then put your own tools and people in the files:")
    for command in commands:
        out.print(f"  rolegate {command} --policies {path}", style="cyan")
