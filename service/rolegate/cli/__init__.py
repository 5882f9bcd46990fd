"""The `rolegate` command.

It exits 0 for allowed, valid or no difference; 1 for refused, invalid or different; 2 otherwise.
"""

import io
import os
import sys
import traceback

from rolegate.cli.app import app
from rolegate.cli.shared.options import refuse_empty
from rolegate.cli.shared.output import complain, errors, print_problems
from rolegate.client import AdminRefused, RolegateError
from rolegate.model.errors import Error
from rolegate.model.names import printable
from rolegate.model.problems import InvalidPolicy


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's code page may lack a user's letters
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        refuse_empty(sys.argv[1:], os.environ)
        app(prog_name="rolegate")
    except InvalidPolicy as error:
        print_problems(error.problems, err=True)
        complain("the policy is invalid")
    except AdminRefused as refused:
        errors.print(printable(str(refused), 2000), style="red")
        sys.exit(1)
    except (Error, RolegateError) as error:
        complain(str(error))
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except UnicodeEncodeError:
        complain("an argument is not valid text in this locale")
    except Exception:
        traceback.print_exc()  # our own fault, but it must not exit 1, which means "refused"
    sys.exit(2)
