"""Finds the secrets in a client's settings, and puts variables in their place.

A value in `env` or `headers` counts as a secret unless it clearly is none. An argument or a URL
counts as one only if its name or its form says so.
"""

import os
import re
from dataclasses import dataclass, field
from string import Template

from rolegate.formats.toml_file import comment

Text = str | Template  # a Template names variables

_LONGEST = 2000  # characters; a longer text is not searched, and counts as a secret
_PLACEHOLDER = re.compile(r"\$\{([^{}]+)\}")
_TELLING = (
    "(?:key|token|secret|pass|pwd|auth|credential|cookie|session|signature|private|dsn|webhook"
    "|(?<![a-z])(?:pat|pw|pin|sig)(?![a-z]))"
)
_names_a_secret = re.compile(f"(?i){_TELLING}").search
_names_a_setting = re.compile(
    "(?i)(path|(^|[_-])(level|mode|env|region|host|dir|lang|tz|timezone|model|version|transport))$"
).search
_is_simple = re.compile(r"(?i)true|false|yes|no|on|off|\d{0,5}|[~.]*/[^+=]*|\S+://\S*").fullmatch
_shows_a_secret = re.compile(
    rf"""(?ix)
    {_TELLING}[\w-]*+["']?\s*+[:=]\s*+["']?+(?!bearer\s*$)[^\s&]  # api_key=…, "token": "…"
    | [?&][^=&?]*?{_TELLING}[^=&]*+=[^&]                          # in a URL's query
    | \s--?[\w-]*?{_TELLING}[\w-]*+\s++\S | bearer\s++\S          # inside a shell's command
    | :(?!//)\S+@(?!sha256:) | https?://[^/]*[^/:]@               # credentials before a host
    | \b(?:sk-|[sr]k_|gh[opsu]_|github_pat_|glpat-|xox[a-z]-|eyJ)[\w-]{{8}}  # a well-known prefix
    """
).search
# A long run of letters and digits, or a UUID.
_looks_random = re.compile(
    r"(?<![^\W_])(?<!sha256:)(?=[^\W_]*\d)(?=[^\W_]*[A-Za-z])[^\W_]{16}"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-"
).search
# The start of a secret that may stay in sight: an HTTP scheme, or a URL's origin.
_HARMLESS_START = re.compile(
    r"(?i)(authorization: *)?(bearer|basic|token) +|https?://[a-z.-]+(:\d+)?/(?!.*@)|"
)


@dataclass
class Variable:
    server: str
    place: str  # where its value was written, or who is to give it
    value: str | None = field(repr=False)  # None if it is not for the environment file


class Variables:
    def __init__(self) -> None:
        self.found: dict[str, Variable] = {}
        self.defaults: dict[str, str] = {}  # of VS Code's inputs

    def values(self) -> dict[str, str]:
        return {name: each.value for name, each in self.found.items() if each.value}

    def file_text(self) -> str:
        """Returns the environment file. Only a value that needs quotes gets them."""
        text = "# The secrets of gateway.toml. A variable in the environment wins over its line.\n"
        for name, each in self.found.items():
            value = each.value or ""
            if re.search(r"""["'\\\n\r]|^\s|\s$|(^|\s)#""", value):
                value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
            text += "\n" + comment(f"{each.server}: {each.place}")
            text += f"{name}={value}\n" if value else f"# {name}=\n"
        return text

    def value(self, server: str, name: str, text: str, place: str) -> Text:
        """Converts the value of a variable or a header."""
        return self._converted(server, name, place, text, secret=not _is_setting(name, text))

    def url(self, server: str, text: str) -> Text:
        return self._converted(server, "url", "its URL", text, secret=_holds_secret(text))

    def argument(self, server: str, word: str, before: str, place: str) -> Text:
        """Converts one word of a command. `before` is the word before it."""
        name, start, text = "", "", word
        if re.fullmatch(r"--?[\w-]+", before) and _names_a_secret(before) and word[:1] != "-":
            name = before
        elif named := re.fullmatch(r"((?:--env=|-e)?-*([\w.-]+)=)(.*)", word, re.DOTALL):
            start, name, text = named.groups()
        is_variable = start and (before in ("-e", "--env") or start.startswith("--env="))  # Docker
        by_name = is_variable or _names_a_secret(name)
        secret = not _is_setting(name, text) if by_name else _holds_secret(text)
        return self._converted(server, name or place, place, text, secret=secret, start=start)

    def _converted(
        self, server: str, name: str, place: str, text: str, *, secret: bool, start: str = ""
    ) -> Text:
        """Puts variables in the place of the text's placeholders and, if it is secret, the rest."""
        if secret and (harmless := _HARMLESS_START.match(text)):
            start, text = start + harmless[0], text[harmless.end() :]
        label = name if _upper(name).startswith(_upper(server)) else f"{server} {name}"
        parts = _PLACEHOLDER.split(text)
        for index, part in enumerate(parts):
            if index % 2:
                start += self._reference(server, part)
            elif secret and part and (len(parts) == 1 or re.search(r"\w", part)):
                start += self._add(f"MCP_{_upper(label)}", Variable(server, place, part))
            else:
                start += part.replace("$", "$$")
        template = Template(start)
        return template if template.get_identifiers() else template.substitute()

    def _reference(self, server: str, inside: str) -> str:
        """Converts a placeholder, given without its braces."""
        if not (named := re.fullmatch(r"(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-(.*))?", inside)):
            key = inside.removeprefix("input:")
            variable = Variable(server, f"${{{inside}}}", self.defaults.get(key) or None)
            return self._add(f"MCP_{_upper(key)}", variable)
        name, default = named.groups()
        if default == "" and not os.environ.get(name):
            return ""
        variable = self.found.setdefault(name, Variable(server, "the client's environment", None))
        if default and variable.value is None:
            variable.place, variable.value = f"the default of ${{{name}}}", default
        return self._add(name, Variable(server, variable.place, default or variable.value))

    def _add(self, base: str, variable: Variable) -> str:
        """Names a variable, with a number if the name stands for something else already."""
        name, number = base, 1
        while (other := self.found.setdefault(name, variable)).value != variable.value or (
            other.value is None and other.place != variable.place
        ):
            name = f"{base}_{(number := number + 1)}"
        return f"${{{name}}}"


def _is_setting(name: str, text: str) -> bool:
    """Returns whether a named value clearly is no secret."""
    if _names_a_secret(name):
        return text.lower() in ("true", "false")
    is_simple = len(text) <= _LONGEST and _is_simple(_PLACEHOLDER.sub("", text))
    return bool(is_simple or _names_a_setting(name)) and not _holds_secret(text)


def _holds_secret(text: str) -> bool:
    if len(text := _PLACEHOLDER.sub("", text)) > _LONGEST:
        return True
    return bool(_shows_a_secret(text) or (_looks_random(text) and not text.startswith("/")))


def _upper(name: str) -> str:
    return "_".join(re.findall("[A-Z0-9]+", name.upper()))
