"""The `rolegate` command.

It exits 0 for allowed, valid or no difference; 1 for refused, invalid or different; 2 otherwise.
"""

import io
import os
import sys

from rolegate.cli.app import app
from rolegate.cli.shared.options import refuse_empty


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's code page may lack a user's letters
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        refuse_empty(sys.argv[1:], os.environ)
        app(prog_name="rolegate")
    except Exception as error:
        from rolegate.cli.failures import report  # slow to import: it needs Rich and gRPC

        sys.exit(report(error))
