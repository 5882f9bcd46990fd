"""The `rolegate` command.

It exits 0 if the answer is allowed, valid or no difference, and 1 if it is refused, invalid or
different. It exits 2 if it could not get an answer.
"""

import io
import os
import sys
import traceback

from rolegate.cli.app import app
from rolegate.cli.ignored_settings import refuse_empty
from rolegate.common.interpreter import collect_rarely
from rolegate.model.errors import Error


def main() -> None:
    collect_rarely()  # or collections would take a tenth of a gateway's start
    # A pipe's default encoding may not hold every name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        refuse_empty(sys.argv[1:], os.environ)
        app(prog_name="rolegate")
    except Exception as error:
        sys.exit(_report(error))


def _report(error: Exception) -> int:
    """Prints the error, and returns the exit status."""
    # Rich and gRPC are slow to import, and `rolegate --help` needs neither.
    from rolegate.cli.shared.output import complain, print_problems, warn
    from rolegate.client import AdminRefused, RolegateError
    from rolegate.model.problems import InvalidPolicy

    match error:
        case InvalidPolicy():
            print_problems(error.problems, err=True)
            complain(error.summary)
        case AdminRefused():
            warn(str(error), "red")
            return 1
        case Error() | RolegateError():
            complain(str(error))
        case OSError():
            complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        case UnicodeEncodeError():
            complain("an argument is not valid text in this locale")
        case _:  # a bug in rolegate; it must not exit 1, which means "refused"
            traceback.print_exception(error)
    return 2
