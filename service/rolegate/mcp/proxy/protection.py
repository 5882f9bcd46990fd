"""Keeps the upstream away from rolegate's own files.

The service protects the files that it knows of, in the path arguments that the catalog binds. The
proxy covers what only it can see: its own files, the server's command line, the client's roots,
unbound arguments, and symlinks on its disk. This module is enforced even in a dry run.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any
from urllib.parse import unquote, urlsplit

from rolegate.client import RolegateError
from rolegate.client.interface import AccountClient
from rolegate.common.own_files import own_files
from rolegate.common.protected import Protected
from rolegate.common.selectors import LONGEST_VALUE, Fault, Tree, fold, parse
from rolegate.common.text import printable
from rolegate.common.uri_templates import readings_of
from rolegate.mcp._failures import Refused, refused
from rolegate.mcp._time_shares import in_thread
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.settings import prefix_of
from rolegate.mcp.proxy.upstream.settings import UpstreamError, UpstreamSettings, warn_once
from rolegate.v1 import policy_pb2 as pb

_METHODS = {
    pb.KIND_TOOL: "tools/call",
    pb.KIND_PROMPT: "prompts/get",
    pb.KIND_RESOURCE: "resources/read",
}
# Arguments with these names hold prose: a search for "policy" does not mean the folder `policy`.
_PROSE = {"query", "q", "text", "message", "content", "body", "title", "subject", "description"}
_FEW, _MAY_LEAD_ELSEWHERE = 16, re.compile("[/~$%]").search
_IS_NOT_PLAIN = re.compile("[/~$%\0]|^file:", re.IGNORECASE).search
_FRESH_FOR = 1.0  # seconds
_Entry = tuple[str, str]  # a method, such as tools/call, and the name that the server uses


class Protection:
    def __init__(
        self,
        source: UpstreamSettings,
        name: str | None,
        client: AccountClient,
        own: Sequence[Path],
        *,
        any_folder: bool = False,
    ) -> None:
        """`own` lists the files that the proxy's flags name.

        `any_folder` skips the search of the server's command for folders that it works in.
        """
        self._source, self._client, self._own = source, client, own
        self._prefix, self._any_folder = prefix_of(name), any_folder
        self._named = [] if any_folder else list(dict.fromkeys(paths_in(source)))
        self._protected = Protected()
        self._bound: dict[_Entry, dict[str, bool]] = {}  # maps selectors to `shallow`
        # Maps each folder in the server's command to a protected path inside it.
        self._exposed: dict[str, str] = {}
        self._read_at: float | None = None

    async def start(self) -> None:
        """Raises UpstreamError if the command exposes a protected file and no path is bound."""
        with suppress(RolegateError):  # `check_call` retries, and fails until this works
            await self._read()
        if self._exposed and not self._bound:
            raise UpstreamError("is not started", self._advice("the catalog binds no path"))

    def allows_root(self, root: str) -> bool:
        """Returns whether the server may be given this root, because it reaches no own file."""
        if self._read_at is None:
            return False
        try:
            resolved = _locations(root, self._source)
        except ValueError:
            return False
        return not any(self._protected.is_reached(path, shallow=False) for path in resolved)

    async def check_call(self, method: str, params: Json) -> None:
        """Raises Refused if a call that the guard has allowed could reach a protected file."""
        if self._exposed or self._read_at is None or monotonic() > self._read_at + _FRESH_FOR:
            await self._read()
        if "uri" in params:
            bound: dict[str, bool] = {}
            uri, (stem, _, query) = params["uri"], params["uri"].partition("?")
            written = (pair.partition("=")[2] for pair in query.split("&"))
            others = {value: False for one in written for value in readings_of(one) if value}
            others |= dict.fromkeys((uri, uri.partition("://")[2], stem.partition("://")[2]), True)
        else:
            name, arguments = params["name"], params["arguments"]
            selectors = self._bound.get((method, name), {})
            if self._exposed and arguments and not selectors:
                warn_once(f"{name} is refused: {self._advice('its entry binds no path')}")
                raise _refusal(name)
            if not (selectors or self._exposed) and self._names_no_file(arguments):
                return
            bound = _selected(selectors, arguments)
            # If a tool has bound paths, its other arguments are assumed not to name folders.
            takes_folders = not (selectors or self._any_folder)
            others = dict.fromkeys(_texts(arguments), False)
            named = {key: value for key, value in arguments.items() if fold(key) not in _PROSE}
            others |= dict.fromkeys(_texts(named), takes_folders)
            others = {text: folder for text, folder in others.items() if text not in bound}
        # Resolving a path can block on a slow disk. For a few plain words, a thread costs more.
        if bound or len(others) > _FEW or any(map(_MAY_LEAD_ELSEWHERE, others)):
            found = await in_thread(partial(self._reaching, bound, others))
        else:
            found = self._reaching(bound, others)
        if found:
            raise _refusal(found)

    def _names_no_file(self, arguments: Json) -> bool:
        """Returns True, cheaply, for a few plain texts of which none is a file or folder's name."""
        folder, texts = self._source.folder or os.curdir, _texts(arguments)
        for text in texts:
            if len(texts) > _FEW or _IS_NOT_PLAIN(word := text.strip()):
                return False
            try:
                if self._source.command and os.access(f"{folder}/{word}", os.F_OK):
                    return False
            except ValueError:  # the file system's encoding cannot spell it
                return False
        return True

    async def _read(self) -> None:
        request = pb.GetPathProtectionRequest()
        answer = await self._client.call(self._client.policy.GetPathProtection, request)
        ours = own_files(*self._own).paths
        self._protected = Protected([*answer.protected_paths, *ours])
        self._bound = {}
        for binding in answer.bindings:
            if binding.entry.startswith(self._prefix):
                entry = _METHODS[binding.kind], binding.entry.removeprefix(self._prefix)
                self._bound.setdefault(entry, {})[binding.selector] = binding.shallow
        # The service may run on another machine, so only paths that exist here count.
        paths = [*filter(os.path.lexists, answer.protected_paths), *ours]
        self._exposed = {
            folder: path
            for path in reversed(paths)
            for folder in self._named
            if Protected([folder]).holds(path)
        }
        self._read_at = monotonic()

    def _advice(self, lack: str) -> str:
        folder, path = next(iter(self._exposed.items()))
        return (
            f"the server is given {folder}, which holds rolegate's own {path}, and {lack}. "
            "Give it a folder that does not, move that file, or bind the paths with `objects` in "
            "the catalog. If its tools open no files, use --unsafe-any-folder "
            "(unsafe_any_folder = true in gateway.toml)"
        )

    def _reaching(self, bound: Mapping[str, bool], others: Mapping[str, bool]) -> str | None:
        """Returns the first argument value that could reach a protected path, or None.

        `bound` says whether each path is shallow, and `others` whether each text may be a folder.
        """
        for text, shallow in bound.items():
            with suppress(ValueError):
                resolved = self._bound_locations(text)
                if any(self._protected.is_reached(path, shallow=shallow) for path in resolved):
                    return text
        return next((t for t in others if self._seems_to_reach(t, or_above=others[t])), None)

    def _bound_locations(self, text: str) -> Iterator[str]:
        """A relative path may start in a folder that the command names, or in an unknown one."""
        yield from _locations(text, self._source)
        for form in _forms(text):
            if form and not os.path.isabs(form):
                yield form
                for folder in filter(os.path.isdir, self._named):
                    yield from _with_target(os.path.join(folder, form))

    def _seems_to_reach(self, text: str, *, or_above: bool) -> bool:
        """Checks an unbound text. Most are not paths, so wildcards and a lone "/" are ignored."""
        folders = [self._source.folder or os.curdir, *self._exposed] if self._source.command else []
        or_above = or_above and bool(folders and text.strip("/~."))
        with suppress(ValueError):
            for form in filter(None, _forms(text.partition("\0")[0])):
                if os.path.isabs(form):
                    resolved = _with_target(form)
                    if or_above and any(map(self._protected.is_above, resolved)):
                        return True
                else:
                    paths = (os.path.join(folder, form) for folder in folders)
                    likely = (path for path in paths if _is_likely(path, form, or_above))
                    resolved = [location for path in likely for location in _with_target(path)]
                if any(map(self._protected.is_inside, resolved)):
                    return True
        return False


def _is_likely(path: str, text: str, or_folder: bool) -> bool:
    """Returns whether a relative text looks like a path, judging by what exists on disk."""
    if "/" in text:
        return os.path.isdir(os.path.dirname(path.rstrip("/")))
    return os.path.exists(path) if or_folder else os.path.isfile(path)


def _refusal(what: str) -> Refused:
    sentence = f'"{printable(what, 80)}" could reach rolegate\'s own files, which no grant opens'
    return refused("object_not_granted", sentence)


def paths_in(source: UpstreamSettings) -> Iterator[str]:
    """Yields every path that a command or its variables may name, as in `-v PATH:/x`."""
    words = [*source.command[1:], *source.env.values()]
    if any(word.endswith("sh") for word in source.command[:2]):  # as in `sh -c "server ~"`
        words += [part.strip("\"';") for word in words for part in word.split()]
    for word in words:
        parts = {word, *re.split("[=,:]", word), re.sub("^-[A-Za-z](?=[/~.])", "", word)}
        for part in sorted(filter(None, parts)):
            with suppress(ValueError):
                yield from _locations(part, source)


def _locations(text: str, source: UpstreamSettings) -> list[str]:
    """Returns every absolute path that a text may lead the server to, from where it starts."""
    paths = (os.path.join(source.folder or "", form) for form in _forms(text))
    return [location for path in paths for location in _with_target(path)]


def _forms(text: str) -> list[str]:
    """Returns every path that a server might read this text as, such as by decoding `%2e`."""
    forms = [text.strip()]
    if forms[0].lower().startswith("file:"):
        forms = [urlsplit(forms[0]).path, forms[0][len("file:") :].removeprefix("//")]
    forms += [unquote(form) for form in forms]
    return list(dict.fromkeys(os.path.expanduser(os.path.expandvars(form)) for form in forms))


def _with_target(path: str) -> list[str]:
    """Returns the absolute path, and also its real path if symlinks lead elsewhere."""
    return list(dict.fromkeys((os.path.abspath(path), os.path.realpath(path))))


def _selected(selectors: Mapping[str, bool], arguments: Json) -> dict[str, bool]:
    """Maps each path that the selectors find to whether all of those selectors are shallow."""
    tree, paths = Tree.of(selectors), dict[str, bool]()
    for selector, shallow in selectors.items():
        found: list[tuple[Fault | None, object]] = []
        if steps := parse(selector):
            tree.select(steps, arguments, found)
        for fault, value in found:
            if fault is None and isinstance(value, str):
                paths[value] = shallow and paths.get(value, True)
    return paths


def _texts(arguments: Json) -> list[str]:
    """Returns the strings in the arguments that could be paths, including keys with a slash."""
    texts: list[str] = []
    values: list[Any] = [arguments]
    for value in values:  # the loop also visits what it appends
        if type(value) is str:
            if len(value) <= LONGEST_VALUE:
                texts.append(value)
        elif type(value) is dict:
            values += value.values()
            if "/" in "".join(value):
                values += (key for key in value if "/" in key)
        elif type(value) is list:
            values += value
    return texts
