"""Tells the user why a command failed."""

import traceback

from rolegate.cli.shared.output import complain, errors, print_problems
from rolegate.client import AdminRefused, RolegateError
from rolegate.common.text import printable
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy


def report(error: Exception) -> int:
    """Prints the error, and returns the exit status."""
    match error:
        case InvalidPolicy():
            print_problems(error.problems, err=True)
            complain("the policy is invalid")
        case AdminRefused():
            errors.print(printable(str(error), 2000), style="red")
            return 1
        case Error() | RolegateError():
            complain(str(error))
        case OSError():
            complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        case UnicodeEncodeError():
            complain("an argument is not valid text in this locale")
        case _:  # our own fault, but it must not exit 1, which means "refused"
            traceback.print_exception(error)
    return 2
