"""Reads a Casbin model.conf, to check that it is a standard RBAC model."""

import re
from dataclasses import dataclass

from rolegate.formats.lines import split_lines
from rolegate.model.errors import Error
from rolegate.model.names import quoted

_ALLOW = "some(where(p.eft==allow))"
_EFFECTS = (_ALLOW, f"{_ALLOW}&&!some(where(p.eft==deny))", "priority(p.eft)||deny")
# With each of these functions, a plain name matches at least itself.
_WIDER = re.compile(r"(?:keyMatch[2-5]?|globMatch|regexMatch|g2)\((r\.\w+),(p\.\w+)\)")


@dataclass(frozen=True)
class Layout:
    """Which cells a `p` line has in addition to a subject, an object and an action."""

    domains: bool
    effects: bool

    def __str__(self) -> str:
        return f"p, SUBJECT, {'DOMAIN, ' * self.domains}OBJECT, ACTION{', EFFECT' * self.effects}"


def read_model(name: str, text: str) -> Layout:
    """Returns the layout. Raises Error if the model could refuse what the standard one allows."""
    joined = "\n".join(line.partition("#")[0].strip() for line in split_lines(text))
    settings = dict(re.findall(r"^(\w+)=(.*)", re.sub(r"\\\n|[ \t]", "", joined), re.MULTILINE))

    def unlike(what: str, key: str) -> Error:
        found = quoted(settings[key]) if key in settings else "missing"
        return Error(f"{name} is not stock RBAC, so nothing was written: its {what} is {found}")

    asked, stated = settings.get("r", "").split(","), settings.get("p", "").split(",")
    layout = Layout(len(asked) == 4, stated[-1] == "eft")
    if len(asked) not in (3, 4):
        raise unlike("request", "r")
    if len(stated) != len(asked) + layout.effects:
        raise unlike("policy definition", "p")
    if settings.get("g") != "_,_" + ",_" * layout.domains:
        raise unlike("role definition", "g")
    if settings.get("e") not in _EFFECTS:
        raise unlike("effect", "e")
    stock = {f"g(r.{asked[0]},p.{stated[0]}{f',r.{asked[1]}' * layout.domains})"}
    stock |= {f"r.{r}==p.{p}" for r, p in zip(asked[1:], stated[1:], strict=False)}
    matcher = re.sub(r"(p\.\w+)==(r\.\w+)", r"\2==\1", settings.get("m", ""))
    if not layout.effects:  # with effects, a deny line could match more than its plain name
        matcher = _WIDER.sub(r"\1==\2", matcher)
    if set(matcher.split("&&")) != stock:
        raise unlike("matcher", "m")
    return layout
