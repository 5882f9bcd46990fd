"""Keeps the upstream away from rolegate's own files.

The decision does that for the paths that the catalog binds, and the files that the service knows.
The proxy adds what only it can see: its own files, the server's command line, the client's roots,
arguments that are not bound, and symlinks on its disk. A dry run enforces all of this.
"""

import asyncio
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from urllib.parse import unquote, urlsplit

from rolegate.client import RolegateError
from rolegate.client.interface import AccountClient
from rolegate.common.own_files import own_files
from rolegate.common.protected import Protected
from rolegate.common.selectors import LONGEST_VALUE, Fault, Tree, fold, parse
from rolegate.common.text import printable
from rolegate.mcp._failures import Refused, refused
from rolegate.mcp.guard.lists import Wire
from rolegate.mcp.proxy.naming import prefix_of
from rolegate.mcp.proxy.upstream.source import Source, UpstreamError, warn_once
from rolegate.v1 import policy_pb2 as pb

_METHODS = {
    pb.KIND_TOOL: "tools/call",
    pb.KIND_PROMPT: "prompts/get",
    pb.KIND_RESOURCE: "resources/read",
}
# Arguments with these names hold words, so a search for "policy" names no folder.
_PROSE = {"query", "q", "text", "message", "content", "body", "title", "subject", "description"}
_FEW, _MAY_LEAD_ELSEWHERE = 16, re.compile("[/~$%]").search
_FRESH_FOR = 1.0  # seconds
_Entry = tuple[str, str]  # a method, such as tools/call, and the name that the server uses


class Protection:
    def __init__(
        self,
        source: Source,
        name: str | None,
        client: AccountClient,
        own: Sequence[Path],
        *,
        any_folder: bool = False,
    ) -> None:
        """`own` are the files that the proxy's flags name.

        With `any_folder`, nothing in the command is taken for a folder that the server works in.
        """
        self._source, self._client, self._own = source, client, own
        self._prefix, self._any_folder = prefix_of(name), any_folder
        self._named = [] if any_folder else list(dict.fromkeys(_places_in(source)))
        self._protected = Protected()
        self._bound: dict[_Entry, dict[str, bool]] = {}  # whether each path's selector is shallow
        self._exposed: dict[str, str] = {}  # each named folder that holds a protected path
        self._read_at: float | None = None

    async def start(self) -> None:
        """Raises UpstreamError if nothing would keep the server from the files that it is given."""
        with suppress(RolegateError):  # no call runs until the service has answered
            await self._read()
        if self._exposed and not self._bound:
            raise UpstreamError("is not started", self._advice("the catalog binds no path"))

    def spares(self, root: str) -> bool:
        """Whether the server may be given this root, which it may take as leave to work there."""
        if self._read_at is None:
            return False
        try:
            places = [place for form in _forms(root) for place in _with_target(form)]
        except ValueError:
            return False
        return not any(self._protected.is_reached(place, shallow=False) for place in places)

    async def screen(self, method: str, params: Wire) -> None:
        """For a call, a prompt or a resource that the guard has let through. Raises Refused."""
        if self._exposed or self._read_at is None or monotonic() > self._read_at + _FRESH_FOR:
            await self._read()
        if "uri" in params:
            bound, others = (
                {},
                dict.fromkeys((params["uri"], params["uri"].partition("://")[2]), True),
            )
        else:
            name, arguments = params["name"], params["arguments"]
            selectors = self._bound.get((method, name), {})
            if self._exposed and arguments and not selectors:
                warn_once(f"{name} is refused: {self._advice('its entry binds no path')}")
                raise _refusal(f'"{printable(name, 80)}"')
            bound = _selected(selectors, arguments)
            # A tool that binds its paths takes its other arguments as text, such as a content.
            takes_folders = not (selectors or self._any_folder)
            others = dict.fromkeys(_texts(arguments), False)
            named = {key: value for key, value in arguments.items() if fold(key) not in _PROSE}
            others |= dict.fromkeys(_texts(named), takes_folders)
            others = {text: folder for text, folder in others.items() if text not in bound}
        # A path may lead to a slow disk. A few plain words are cheaper to look at than a thread is.
        if bound or len(others) > _FEW or any(map(_MAY_LEAD_ELSEWHERE, others)):
            found = await asyncio.to_thread(self._reaching, bound, others)
        else:
            found = self._reaching(bound, others)
        if found:
            raise _refusal(f'"{printable(found, 80)}"')

    async def _read(self) -> None:
        answer = await self._ask()
        ours = own_files(*self._own).paths
        self._protected = Protected([*answer.protected_paths, *ours])
        self._bound = {}
        for binding in answer.bindings:
            if binding.entry.startswith(self._prefix):
                entry = _METHODS[binding.kind], binding.entry.removeprefix(self._prefix)
                self._bound.setdefault(entry, {})[binding.selector] = binding.shallow
        # The service may be on another machine.
        paths = [*filter(os.path.lexists, answer.protected_paths), *ours]
        self._exposed = {
            folder: path
            for path in reversed(paths)
            for folder in self._named
            if Protected([folder]).holds(path)
        }
        self._read_at = monotonic()

    async def _ask(self) -> pb.GetPathProtectionResponse:
        client = self._client
        return await client.call(client.policy.GetPathProtection, pb.GetPathProtectionRequest())

    def _advice(self, lack: str) -> str:
        folder, path = next(iter(self._exposed.items()))
        return (
            f"the server is given {folder}, which holds rolegate's own {path}, and {lack}. "
            "Give it a folder that does not, move that file, or bind the paths with `objects` in "
            "the catalog. If its tools open no files, pass --unsafe-any-folder"
        )

    def _reaching(self, bound: Mapping[str, bool], others: Mapping[str, bool]) -> str | None:
        """The first text that could reach a protected path. `others` say which may be a folder."""
        for text, shallow in bound.items():
            with suppress(ValueError):
                places = (place for form in _forms(text) for place in _with_target(form))
                if any(self._protected.is_reached(place, shallow=shallow) for place in places):
                    return text
        return next((t for t in others if self._seems_to_reach(t, or_above=others[t])), None)

    def _seems_to_reach(self, text: str, *, or_above: bool) -> bool:
        """Most texts are no path, so a wildcard or a lone "/" in one is taken for none."""
        folders = [os.curdir, *self._exposed] if self._source.command else []
        or_above = or_above and bool(folders and text.strip("/~."))
        with suppress(ValueError):
            for form in filter(None, _forms(text.partition("\0")[0])):
                if os.path.isabs(form):
                    places = _with_target(form)
                    if or_above and any(map(self._protected.is_above, places)):
                        return True
                else:
                    paths = (os.path.join(folder, form) for folder in folders)
                    likely = (path for path in paths if _is_likely(path, form, or_above))
                    places = [place for path in likely for place in _with_target(path)]
                if any(map(self._protected.is_inside, places)):
                    return True
        return False


def _is_likely(path: str, text: str, or_folder: bool) -> bool:
    """Whether a relative text names a file, a new file in a folder, or perhaps a folder."""
    if "/" in text:
        return os.path.isdir(os.path.dirname(path.rstrip("/")))
    return os.path.exists(path) if or_folder else os.path.isfile(path)


def _refusal(what: str) -> Refused:
    return refused(
        "object_not_granted", f"{what} could reach rolegate's own files, which no grant opens"
    )


def _places_in(source: Source) -> Iterator[str]:
    """All that a command's arguments and variables may name, as in `--dir=PATH` or `-v PATH:/x`."""
    words = [*source.command[1:], *source.env.values()]
    if any(word.endswith("sh") for word in source.command[:2]):  # as in `sh -c "server ~"`
        words += [part.strip("\"';") for word in words for part in word.split()]
    for word in words:
        parts = {word, *re.split("[=,:]", word), re.sub("^-[A-Za-z](?=[/~.])", "", word)}
        for part in sorted(filter(None, parts)):
            with suppress(ValueError):
                yield from (place for form in _forms(part) for place in _with_target(form))


def _forms(text: str) -> list[str]:
    """The paths that servers may read a text as. They differ on decoding, and on a URI's host."""
    forms = [text.strip()]
    if forms[0].lower().startswith("file:"):
        forms = [urlsplit(forms[0]).path, forms[0][len("file:") :].removeprefix("//")]
    forms += [unquote(form) for form in forms]
    return list(dict.fromkeys(os.path.expanduser(os.path.expandvars(form)) for form in forms))


def _with_target(path: str) -> list[str]:
    return list(dict.fromkeys((os.path.abspath(path), os.path.realpath(path))))


def _selected(selectors: Mapping[str, bool], arguments: Wire) -> dict[str, bool]:
    """Each path that the selectors find, and whether all that find it are shallow."""
    tree, paths = Tree.of(selectors), dict[str, bool]()
    for selector, shallow in selectors.items():
        found: list[tuple[Fault | None, object]] = []
        if steps := parse(selector):
            tree.select(steps, arguments, found)
        for fault, value in found:
            if fault is None and isinstance(value, str):
                paths[value] = shallow and paths.get(value, True)
    return paths


def _texts(value: object) -> Iterator[str]:
    """Those that are short enough to be a path, with the keys that may be one."""
    waiting = [value]
    while waiting:
        match waiting.pop():
            case str(text) if len(text) <= LONGEST_VALUE:
                yield text
            case dict(held):
                waiting += [*(key for key in held if "/" in key), *held.values()]
            case list(items):
                waiting += items
