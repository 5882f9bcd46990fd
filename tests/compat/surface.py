"""What programs can rely on: public Python names, commands, flags and routes.

Run as a program, it prints that of whichever rolegate it imports, as JSON.
"""

import importlib
import inspect
import json
import pkgutil
import re
from importlib.util import find_spec
from typing import Literal, get_args, get_origin

import typer

MODULES = ("client", "console", "demo", "embedded", "mcp", "mcp.fastmcp", "mcp.oauth", "testing")


def surface():
    """Each promised thing, by a name such as "rolegate serve --listen", with what is promised."""
    from rolegate import v1
    from rolegate.cli.app import app
    from rolegate.demo.__main__ import main

    demo = typer.Typer(add_completion=False)
    demo.command()(main)
    found = {f"rolegate.v1.{module.name}": {} for module in pkgutil.iter_modules(v1.__path__)}
    for name in MODULES:
        if find_spec(f"rolegate.{name}"):
            found.update(_module(importlib.import_module(f"rolegate.{name}")))
    found.update(_instances())
    found.update(_command("rolegate", typer.main.get_command(app)))
    found.update(_command("python -m rolegate.demo", typer.main.get_command(demo)))
    return json.loads(json.dumps(found, default=_plain))


def breaks(old, new, named=()):
    """Whatever could stop a program that was written against `old`, unless it is `named`."""
    removed = [name for name in old.keys() - new.keys() if _last_word(name) in named]
    for name, promised in old.items():
        if name not in new:
            if not any(re.match(rf"{re.escape(whole)}($|[ .(])", name) for whole in removed):
                yield f"{name} is gone"
            continue
        for aspect, was in promised.items():
            now = new[name].get(aspect)
            kept = _KEPT.get(aspect, lambda was, now: was == now)(was, now)
            if not kept and not _is_named(name, aspect, was, now, named):
                yield f"{name}: {aspect} was {was}, and is {now}"


def _last_word(name):
    """Such as --listen, /token, who_am_i or pinned. A constructor goes by its class."""
    return re.findall(r"[\w/-]+", name.removesuffix(".__init__"))[-1]


def _is_named(name, aspect, was, now, named):
    """Naming a function or a command does not announce that it has other parameters."""
    if aspect == "required":
        return set(now) - set(was) <= set(named)
    if aspect == "positional":
        moved = [p for at, p in enumerate(was) if now[at : at + 1] != [p]]
        return (moved[0] if isinstance(moved[0], str) else moved[0][0]) in named
    return _last_word(name) in named


_KEPT = {
    "positional": lambda was, now: now[: len(was)] == was,
    "required": lambda was, now: set(now) <= set(was),
    "bases": lambda was, now: set(was) <= set(now),
    "choices": lambda was, now: not now or (was and set(was) <= set(now)),
}


def _module(module):
    for export in module.__all__:
        value, name = getattr(module, export), f"{module.__name__}.{export}"
        if not inspect.isclass(value):
            yield from _function(name, value)
            continue
        bases = [base.__name__ for base in value.__mro__[1:] if _is_public(base)]
        yield name, {"bases": bases}
        for member, attribute in inspect.getmembers(value):
            protocol = member.endswith(("enter__", "exit__", "__bool__"))
            # Only rolegate makes these.
            constructor = member == "__init__" and not export.endswith(("Call", "WorkspaceAdmin"))
            if member.startswith("_") and not (protocol or constructor):
                continue
            if inspect.isfunction(attribute):
                yield from _function(f"{name}.{member}", attribute)
            else:
                yield f"{name}.{member}", {}


def _is_public(base):
    ours = base.__module__.startswith(("rolegate.client", "rolegate.embedded"))
    exported = getattr(importlib.import_module("rolegate.client"), base.__name__, None) is base
    return exported if ours else not base.__name__.startswith("_")


def _function(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield (
        name,
        {
            "async": inspect.iscoroutinefunction(function),
            "positional": [p.name for p in named if p.kind is not p.KEYWORD_ONLY],
            "required": [p.name for p in named if p.default is p.empty],
        },
    )
    for p in parameters:
        yield f"{name}({p.name})", {} if p.default is p.empty else {"default": p.default}


def _instances():
    """Attributes that only `__init__` sets, and the HTTP routes."""
    from rolegate.client import AsyncClient, Client, RolegateError
    from rolegate.mcp import Refused
    from rolegate.mcp.oauth import AuthorizationServer
    from rolegate.v1.policy_pb2 import Refusal

    oauth = AuthorizationServer(
        AsyncClient(), resource="https://mail.example/mcp", signed_in=str, sign_in_url="/login"
    )
    with Client() as client:  # it connects only when it is called
        for instance in (client, RolegateError(""), Refused(Refusal()), oauth):
            public = (name for name in vars(instance) if not name.startswith("_"))
            yield from ((f"{type(instance).__name__}().{name}", {}) for name in public)
    routes = list(oauth.routes)
    if find_spec("rolegate.console"):
        from rolegate.console import Console

        url = "https://mail.example/admin"
        console = Console(AsyncClient(), url=url, signed_in=str, sign_in_url="/login")
        yield from ((f"Console().{name}", {}) for name in vars(console))
        routes += console.routes
    for route in routes:
        yield from ((f"{method} {route.path}", {}) for method in route.methods)


def _command(name, command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    required = [p.opts[0] for p in command.params if p.required]
    yield name, {"positional": [[p.name, p.nargs] for p in arguments], "required": required}
    for p in command.params:
        for flag in (*p.opts, *p.secondary_opts):
            kind = p.type_descriptor.annotation
            promised = {"variable": p.envvar, "default": p.default, "repeats": p.multiple}
            promised["switch"] = kind is bool
            promised["choices"] = get_args(kind) if get_origin(kind) is Literal else ()
            yield f"{name} {flag}", promised
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", subcommand)


def _plain(value):
    return sorted(value) if isinstance(value, frozenset | set) else str(value)


if __name__ == "__main__":
    print(json.dumps(surface()))
