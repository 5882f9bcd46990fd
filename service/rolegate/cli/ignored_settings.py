"""Rejects flags and variables that would otherwise be ignored without a word."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import pairwise, takewhile
from typing import Any

from rolegate.cli.shared.options import typed
from rolegate.common.flags import OnceOnlyCommand
from rolegate.model import names
from rolegate.model.errors import Error, Malformed

# (flag, other flag, commands): the other flag makes the first one useless on these commands. No
# commands means all of them.
_EXCLUDES = [
    ("--actor", "--as", ()),
    ("--state", "--database", ("apply", "export", "migrate")),
    ("--prefix", "--against", ("scan",)),
    ("--unsafe-trust-hints", "--against", ("scan",)),
]
# (flag, other flag): the first is useless without the other, on any command that has both.
_NEEDS = [
    ("--include-former", "--workspace"),
    ("--include-former", "--at"),
    ("--rename-clashes", "--shared-only"),
    ("--unsafe-http-plaintext", "--http"),
    *((flag, "--against") for flag in ("--as", "--workspace", "--timeout")),
]
# The flags whose values gateway.toml gives.
_IN_GATEWAY = [
    *("--server", "--server-tls", "--server-ca", "--client-cert", "--client-key"),
    *("--unsafe-plaintext", "--policies", "--database"),
]

# These variables have no flag. Each can also be given as a file, in NAME_FILE.
_SECRETS = {
    "ROLEGATE_FRONTEND_TOKEN",
    "ROLEGATE_ACCOUNT_TOKEN",
    "ROLEGATE_ADMIN_TOKEN",
    "ROLEGATE_KEY",
    "ROLEGATE_UPSTREAM_TOKEN",
    "ROLEGATE_METRICS_TOKEN",
    "ROLEGATE_REQUEST_STATE_KEY",
    "ROLEGATE_WEBHOOK_URL",
    "ROLEGATE_WEBHOOK_SECRET",
}
_LIKE_OURS = re.compile(r"ROLE?_?GATE?_?(?!_?UPSTREAM_HEADER_)(.+?)(_FILE)?", re.IGNORECASE)


def refuse_empty(arguments: Sequence[str], environment: Mapping[str, str]) -> None:
    """Raises Error if an argument or a ROLEGATE_ variable is empty.

    `--tls-client-ca "$CA"` with CA unset must fail, and not turn client certificates off.
    """
    own = list(takewhile("--".__ne__, arguments))
    empty = [
        name for name, value in environment.items() if name.startswith("ROLEGATE_") and not value
    ]
    for before, argument in pairwise(["", *own]):
        if not argument:
            empty.append(before if before.startswith("--") else "an argument")
        elif argument.startswith("--") and argument.partition("=")[1:] == ("=", ""):
            empty.append(argument[:-1])
    if empty:
        raise Error(f"{empty[0]} is empty; give it a value, or leave it out")


class CheckedCommand(OnceOnlyCommand):
    """The class of every command. It runs the checks below once the arguments are parsed."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, args)
        self._refuse_useless_flags(ctx)
        self._settle_gateway(ctx)
        self._refuse_misspelt_variables(ctx)
        self._refuse_split_groups(ctx)
        return rest

    def _refuse_useless_flags(self, ctx: Any) -> None:
        """The two tables apply only to typed flags, since a variable may be for another command."""
        flags = {flag.opts[0]: flag for flag in self.params}
        given = {name for name, flag in flags.items() if _is_set(ctx, flag)}
        was_typed = {name for name, flag in flags.items() if typed(ctx, flag.name or "")}
        for name, other, commands in _EXCLUDES:
            if name in was_typed and other in given and (not commands or self.name in commands):
                source = other if other in was_typed else flags[other].envvar
                raise Error(f"{name} has no effect beside {source}; leave out one of them")
        for name, other in _NEEDS:
            if name in was_typed and other in flags and other not in given:
                raise Error(f"{name} needs {other}")
        for name in ("--csv", "--markdown"):
            if name in flags and ctx.params[flags[name].name] and ctx.params["json"]:
                raise Error(f"give {name} or --json, not both")
        # ROLEGATE_AS limits what a change may do, so ignoring it would be unsafe.
        if "ROLEGATE_AS" in os.environ and "--actor" in flags and "--as" not in flags:
            raise Error("this command cannot act for a user, so unset ROLEGATE_AS")

    def _refuse_split_groups(self, ctx: Any) -> None:
        """A variable is split at spaces, so "Sales, EMEA" would put people in the group EMEA."""
        for flag in self.params:
            if flag.opts[0] in ("--group", "--jwt-group") and not typed(ctx, flag.name or ""):
                groups = ctx.params[flag.name] or ()
                try:
                    for group in groups if len(groups) > 1 else ():
                        names.name(group, "group")
                except Malformed:
                    message = f"{flag.envvar} is split at spaces, so use {flag.opts[0]} instead"
                    raise Error(f"{message} for a name with punctuation") from None

    def _settle_gateway(self, ctx: Any) -> None:
        """Lets a typed flag win over a variable, where one of them is --gateway."""
        flags = {flag.opts[0]: flag for flag in self.params}
        if "--gateway" not in flags or not ctx.params["gateway"]:
            return
        optional = [name for name in _IN_GATEWAY if name in flags and not flags[name].required]
        others = [name for name in optional if typed(ctx, flags[name].name or "")]
        if typed(ctx, "gateway"):
            if others:
                raise Error(f"give --gateway or {others[0]}, not both")
        elif others:
            ctx.params["gateway"] = None
        elif "--server" in flags and _is_set(ctx, flags["--server"]):
            raise Error("set ROLEGATE_GATEWAY or ROLEGATE_SERVER, not both")

    def _refuse_misspelt_variables(self, ctx: Any) -> None:
        """Raises Error if an unknown variable looks like a misspelling of one that is unset.

        Other unknown names pass, because Kubernetes and users' scripts set ROLEGATE_ variables too.
        """
        is_set = {str(flag.envvar): _is_set(ctx, flag) for flag in self.params if flag.envvar}
        is_set |= {name: name in os.environ or f"{name}_FILE" in os.environ for name in _SECRETS}
        endings = [name.removeprefix("ROLEGATE_") for name in is_set]
        for name in os.environ:
            if not (parts := _LIKE_OURS.fullmatch(name)):
                continue
            for ending in get_close_matches(parts[1].upper(), endings, 1, cutoff=0.8):
                meant = f"ROLEGATE_{ending}"
                if not is_set[meant] and name not in _variables(ctx.find_root().command):
                    meant += "_FILE" if parts[2] and meant in _SECRETS else ""
                    raise Error(f"rolegate has no variable {name}; did you mean {meant}?")


def _is_set(ctx: Any, flag: Any) -> bool:
    return bool(ctx.get_parameter_source(flag.name).name != "DEFAULT")


def _variables(command: Any) -> Iterator[str]:
    """Yields the variable of every flag. This is slow, since it imports each command."""
    yield from (flag.envvar for flag in command.params)
    for subcommand in getattr(command, "commands", {}).values():
        yield from _variables(subcommand)
