"""Finds the secrets in a client's settings, and puts variables in their place.

A value in `env` or `headers` counts as a secret unless it clearly is none. An argument or a part of
a URL counts as one only if its name or its form says so.
"""

import os
import re
from dataclasses import dataclass, field
from string import Template

from rolegate.formats.toml_file import comment

Text = str | Template  # a Template names variables

_LONGEST = 2000  # characters; a longer text is not searched, and counts as a secret
_PLACEHOLDER = re.compile(r"(\$\{[^{}]+\})")
_TELLING = "key|token|secret|pass|pwd|auth|credential|cookie|session|signature|private|dsn"
_names_a_secret = re.compile(rf"(?i){_TELLING}|webhook|(?<![a-z])(pat|pw|pin|sig)\b").search
_names_a_setting = re.compile(
    "(?i)(path|(^|[_-])(level|mode|env|region|host|dir|lang|tz|timezone|model|version|transport))$"
).search
_names_a_path = re.compile("(?i)(file|path|dir|credentials)$").search
_sets_a_secret = re.compile(rf"""(?i)(?:{_TELLING})\w*+["']?\s*+[:=]|bearer\s""").search
_passes_a_secret = re.compile(rf"(?i)\s--?[\w-]*?(?:{_TELLING})[\w-]*+\s").search
# A well-known prefix, a long run of letters and digits, or a UUID.
_has_token = re.compile(
    r"\b(?:sk-|[sr]k_|gh[opsu]_|github_pat_|glpat-|xox[a-z]-|eyJ)[\w-]{8}"
    r"|(?<![^\W_])(?<!sha256:)(?=[^\W_]*\d)(?=[^\W_]*[A-Za-z])[^\W_]{16}"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-"
).search
_is_simple = re.compile(r"(?i)true|false|yes|no|on|off|\d{0,5}|(~|\.\.?)?/[^+=]*").fullmatch
_is_url = re.compile(r"[a-z][\w+.:-]*://\S*", re.IGNORECASE).fullmatch
# A URL's credentials, a query's name and value, or a segment of its path.
_URL_PART = re.compile(
    r"(?<=://)(?:(?P<user>[^:/@]*:)(?!\d+/).*|[^/?#]*)(?=@)"
    r"|[?&;#](?P<name>[^=&;]*=)[^&;]*|(?<![:/])/[^/?#;]+"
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

    def redacted(self, text: str) -> str:
        values = {*self.values().values(), *(os.environ.get(name, "") for name in self.found)}
        for value in sorted((each for each in values if len(each) > 3), key=len, reverse=True):
            text = text.replace(value, "…")
        return text

    def value(self, server: str, name: str, text: str, place: str) -> Text:
        """Converts the value of a variable or a header."""
        return _text(self._value(server, name, text, place))

    def url(self, server: str, text: str) -> Text:
        return _text(self._url(server, text, "its URL"))

    def argument(self, server: str, word: str, before: str, place: str) -> Text:
        """Converts one word of a command. `before` is the word before it."""
        name, start, text = "", "", word
        if named := re.fullmatch(r"((?:--env=|-e)?-*([\w.-]+)=)(.*)", word, re.DOTALL):
            if before in ("-e", "--env") or word.startswith("--env="):  # as for Docker
                return _text(named[1] + self._value(server, named[2], named[3], place))
            start, name, text = named.groups()
        if re.fullmatch(r"--?[\w-]+", before) and _names_a_secret(before) and word[:1] != "-":
            name, start, text = before, "", word
        if name and _names_a_secret(name):
            found = self._value(server, name, text, place)
        elif _is_url(text):
            found = self._url(server, text, place)
        elif _holds_secret(_PLACEHOLDER.sub("", text)):
            found = self._hidden(server, name or place, text, place)
        else:
            found = self._plain(server, text)
        return _text(start + found)

    # The methods below return the text of a Template.

    def _value(self, server: str, name: str, text: str, place: str) -> str:
        literal = _PLACEHOLDER.sub("", text)
        is_plain: object
        if _names_a_secret(name.replace("_", " ")):
            is_plain = _names_a_path(name) and "/" in literal and _is_simple(literal)
            is_plain = is_plain or literal.lower() in ("true", "false")
        elif _is_url(text):
            return self._url(server, text, place)
        else:
            is_plain = (_is_simple(literal) or _names_a_setting(name)) and not _holds_secret(
                literal
            )
        return self._plain(server, text) if is_plain else self._hidden(server, name, text, place)

    def _url(self, server: str, url: str, place: str) -> str:
        if len(url) > _LONGEST:
            return self._hidden(server, "url", url, place)
        # A placeholder may hold the characters that divide a URL.
        masked = _PLACEHOLDER.sub(lambda found: "_" * len(found[0]), url)
        converted, done = "", 0
        is_secret: object
        for part in _URL_PART.finditer(masked):
            if part["name"]:
                name, start = part["name"], part.end("name")
                is_secret = _names_a_secret(name) or _has_token(part[0])
            elif part[0].startswith("/"):
                name, start = "token", part.start() + 1
                is_secret = _has_token(part[0])
            elif part["user"] and not _has_token(part["user"]):
                name, start, is_secret = "password", part.end("user"), True
            else:
                name, start = "token", part.start()
                is_secret = _has_token(part[0]) or url.startswith("http")
            if is_secret:
                converted += self._plain(server, url[done:start])
                converted += self._hidden(server, name, url[start : (done := part.end())], place)
        return converted + self._plain(server, url[done:])

    def _hidden(self, server: str, name: str, text: str, place: str) -> str:
        """Moves all of the text to variables, but for its placeholders and a scheme."""
        scheme = re.match("(?i)((authorization: *)?(bearer|basic|token) +)?", text)
        converted = scheme[0] if scheme else ""
        parts = _PLACEHOLDER.split(text[len(converted) :])
        for index, part in enumerate(parts):
            if index % 2 or not part or (len(parts) > 1 and not re.search(r"\w", part)):
                converted += self._plain(server, part)
            else:
                label = name if _upper(name).startswith(_upper(server)) else f"{server} {name}"
                converted += self._add(f"MCP_{_upper(label)}", Variable(server, place, part))
        return converted

    def _plain(self, server: str, text: str) -> str:
        return "".join(
            self._reference(server, part[2:-1]) if index % 2 else part.replace("$", "$$")
            for index, part in enumerate(_PLACEHOLDER.split(text))
        )

    def _reference(self, server: str, inside: str) -> str:
        """Converts a placeholder, given without its braces."""
        if named := re.fullmatch(r"(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-(.*))?", inside):
            name, default = named.groups()
            if default == "" and not os.environ.get(name):
                return ""
            if default:
                if name in self.found and self.found[name].value is None:
                    del self.found[name]
                return self._add(name, Variable(server, f"the default of ${{{name}}}", default))
            self.found.setdefault(name, Variable(server, "the client's environment", None))
            return f"${{{name}}}"
        key = inside.removeprefix("input:")
        variable = Variable(server, f"${{{inside}}}", self.defaults.get(key) or None)
        return self._add(f"MCP_{_upper(key)}", variable)

    def _add(self, base: str, variable: Variable) -> str:
        """Names a variable, with a number if the name stands for something else already."""
        name, number = base, 1
        while (other := self.found.setdefault(name, variable)).value != variable.value or (
            other.value is None and other.place != variable.place
        ):
            name = f"{base}_{(number := number + 1)}"
        return f"${{{name}}}"


def _holds_secret(text: str) -> bool:
    if len(text) > _LONGEST:
        return True
    in_text = _sets_a_secret(text) or _passes_a_secret(text) or re.search(r":[^/\s]+@\w", text)
    return bool(in_text and "@sha256:" not in text) or bool(_has_token(text) and text[0] != "/")


def _upper(name: str) -> str:
    return "_".join(re.findall("[A-Z0-9]+", name.upper()))


def _text(template: str) -> Text:
    found = Template(template)
    return found if found.get_identifiers() else found.substitute()
