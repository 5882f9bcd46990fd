"""The flags that describe a caller and a call, for `check`, `tools`, `whoami` and `explain`."""

from dataclasses import dataclass
from typing import Annotated, Any

from google.protobuf import json_format
from google.protobuf.message import Error as ProtobufError
from google.protobuf.struct_pb2 import Struct

from rolegate.cli.shared.options import flag
from rolegate.common.text import printable
from rolegate.model import names
from rolegate.model.catalog import Kind
from rolegate.model.errors import Error
from rolegate.v1 import common_pb2
from rolegate.v1 import policy_pb2 as pb

Scopes = Annotated[
    list[str] | None,
    flag(
        "--scope PERMISSION",
        "Allow only this permission, if the user's role has it. May be repeated.",
    ),
]


@dataclass
class CallerFlags:
    groups: Annotated[
        list[str] | None,
        flag(
            "--group NAME",
            "Treat the user as being in this group, as a sign-in token would. May be repeated.",
        ),
    ] = None
    scopes: Scopes = None

    def message(self, user: str, app: str | None = None) -> pb.Caller:
        if self.groups and app is not None:
            raise Error(
                "give --group or --app, not both: an app has only its owner's stored groups"
            )
        scopes, groups = narrowed(self.scopes), map(names.group, self.groups or ())
        return pb.Caller(user=names.user(user), scopes=scopes, app=app, groups=groups)


@dataclass
class CallFlags:
    pairs: Annotated[
        list[str] | None,
        flag(
            "--arg NAME=VALUE",
            "One argument of the call, as a string; amount=120 and force=true are judged as the "
            "number and the boolean are. Repeat a NAME to make a list.",
        ),
    ] = None
    as_json: Annotated[
        str | None, flag("--arguments JSON", "The call's arguments, as a JSON object.")
    ] = None
    confirmed: Annotated[
        bool, flag("--confirmed", "Assume that the person has confirmed the call.")
    ] = False
    approved: Annotated[
        bool, flag("--approved", "Assume that a second person has approved the call.")
    ] = False
    kind: Annotated[
        Kind, flag("--kind", "Whether TOOL is a tool, a prompt, a resource or a permission.")
    ] = "tool"

    def arguments(self) -> dict[str, Any]:
        """Returns the call's arguments, from --arg and --arguments together."""
        arguments = _json_object(self.as_json) if self.as_json else {}
        values: dict[str, list[str]] = {}
        for pair in self.pairs or ():
            name, equals, value = pair.partition("=")
            if not (name and equals):
                raise Error(f"--arg takes NAME=VALUE, not {names.quoted(pair)}")
            if name in arguments:
                raise Error(f"both --arg and --arguments give {names.quoted(name)}")
            values.setdefault(name, []).append(value)
        return arguments | {name: v[0] if len(v) == 1 else v for name, v in values.items()}


def narrowed(scopes: list[str] | None) -> common_pb2.Scopes | None:
    return common_pb2.Scopes(permissions=scopes) if scopes else None


def _json_object(text: str) -> dict[str, Any]:
    """Parses JSON by way of protobuf, so that a local check sees what a service would see."""
    try:
        sent = json_format.Parse(text, Struct()).SerializeToString()
        return json_format.MessageToDict(Struct.FromString(sent))
    except (json_format.Error, ProtobufError, ValueError) as error:
        cause = printable(str(error), 200)
        raise Error(f'--arguments takes a JSON object, such as {{"id": 7}} ({cause})') from None
