"""Reads the bodies and queries of SCIM requests into changes and searches. It does no I/O."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from operator import or_
from typing import Any
from urllib.parse import parse_qsl, quote

from jiter import from_json
from pydantic import ValidationError
from scim2_models import Context, Error, Group, PatchOp, Path, SCIMException, SearchRequest

from rolegate.app.scim import filters
from rolegate.app.scim.endpoint import ScimError
from rolegate.app.scim.models import MODELS, POLICY, EnterpriseUser, Model, model_of
from rolegate.common.text import printable
from rolegate.model import limits, names
from rolegate.model.errors import Malformed
from rolegate.model.people import HASH_PREFIX, Profile
from rolegate.model.scim import ScimToken
from rolegate.store.scim.changes import Draft, SaveUser
from rolegate.store.scim.groups import MemberEdit, SaveGroup
from rolegate.store.scim.tables import Json, Kind, Resource, StoredToken

BODY_BYTES = 64 * 1024
GROUP_BODY_BYTES = 8 * 1024 * 1024
MOST_OPERATIONS = 10_000
MOST_VALUES = 200  # in any list but that of members, and operations on anything else

_PARAMETERS = ("filter", "startIndex", "count", "attributes", "excludedAttributes")
_MEMBERS = ("members", f"{Group.__schema__}:members".lower())
_OWN_SCHEMAS = tuple(str(one.__schema__).lower() for one in (*MODELS.values(), EnterpriseUser))
_ENTERPRISE = {name.replace("_", "") for name in EnterpriseUser.model_fields} - {"schemas"}
_MANAGER = f"{EnterpriseUser.__schema__}:manager"
_BARE_MANAGER = re.compile(rf"({filters.STRING.pattern})|(?<![\w:.])manager(?= eq )").sub
_BASE_URL = "https://example.com"  # for links that are never shown


@contextmanager
def reading() -> Iterator[None]:
    """Makes the library tolerate what providers send, and turns its errors into ScimError."""
    try:
        with POLICY:
            yield
    except SCIMException as error:
        raise ScimError(error.status, error.scim_type, error.detail) from None
    except ValidationError as error:
        first = Error.from_validation_error(error.errors()[0])
        raise ScimError(400, first.scim_type or "invalidValue", first.detail or "") from None
    except RecursionError:
        raise _bad_syntax("the request is nested too deeply") from None


def parse(body: bytes) -> Json:
    try:
        parsed = from_json(body, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError as error:
        raise _bad_syntax(f"the body is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise _bad_syntax("the body must be a JSON object")
    return parsed


def search(kinds: Sequence[Kind], query: str, body: bytes | None = None) -> SearchRequest[Any]:
    """Reads the parameters of a query string, or of the body of a `.search`."""
    given: Json = dict(parse_qsl(query, keep_blank_values=True)) if body is None else parse(body)
    values = {name: _take(given, name.lower()) for name in _PARAMETERS}
    filters.require_small(values["filter"], "invalidFilter")
    if isinstance(text := values["filter"], str):  # Entra asks `id eq "…" and manager eq "…"`
        values["filter"] = _BARE_MANAGER(lambda found: found[1] or f"{_MANAGER}.value", text)
    for name in ("attributes", "excludedAttributes"):
        filters.require_small(str(values[name]), "invalidPath")
    model: Any = SearchRequest.__class_getitem__(reduce(or_, (MODELS[kind] for kind in kinds)))
    found: SearchRequest[Any] = model.model_validate(values)
    return found


def user_change(sender: StoredToken, old: Resource | None, body: bytes, *, patch: bool) -> SaveUser:
    given, token = parse(body), sender.token
    if patch and old:
        document = _document(_patched(old, given, _operations(given)))
    else:
        document = _document(_whole("User", given))
    active = document.get("active")
    if not patch:  # what is stored only says that `active` is assigned, until a PATCH removes it
        document.setdefault("active", not (old and old.suspension))

    try:
        user = _user_id(token, document)
    except Malformed:
        # Providers rename leavers as they deactivate them. A refusal would leave them their access.
        if not (old and active is False and document.get("userName")):
            raise
        user = old.name
    profile = Profile(token.workspace, user, _name(document), _email(document), by_scim=True)
    return SaveUser(sender, old, _draft(user, document, "userName"), profile, active)


def _user_id(token: ScimToken, document: Json) -> str:
    for attribute in ("userName", token.user_id_attribute):
        if not document.get(attribute):
            raise Malformed(f"{attribute} is required")
    names.label(document["userName"], "userName")
    user = names.user(document[token.user_id_attribute])
    if user.lower().startswith((names.GROUP_PREFIX, HASH_PREFIX)):
        raise Malformed(f'a user id may not start with "{user.partition(":")[0]}:"')
    if not token.allows(user):
        raise Malformed(f"this token is for {token.allowed_ids()}, and not {names.quoted(user)}")
    return user


def group_change(
    sender: StoredToken, old: Resource | None, body: bytes, *, patch: bool
) -> SaveGroup:
    """Members bypass the library, which would need the whole list in order to change one."""
    given, members = parse(body), MemberEdit()
    if patch and old:
        others = [one for one in _operations(given) if not _edit_members(members, one)]
        document = _document(_patched(old, given, others)) if others else old.document
    else:
        members.clear()
        members.add(_member_ids(_take(given, *_MEMBERS)))
        document = _document(_whole("Group", given))
    draft = _draft(_group_name(document["displayName"]), document, "displayName")
    return SaveGroup(sender, old, draft, members)


def _group_name(display_name: str) -> str:
    """Percent-encodes a name that no rule could hold, such as "Sales*".

    Refusing it would also refuse the removals that come with it, and leave the old name in force.
    """
    with suppress(Malformed):
        return names.group(display_name)
    return names.group(quote(names.label(display_name, "displayName"), safe=""))


def _whole(kind: Kind, given: Json) -> Model:
    for name in ("id", "meta", "groups"):  # providers send back what they have read
        _take(given, name)
    _require_small(given)
    model: Model = MODELS[kind].model_validate(given, scim_ctx=Context.RESOURCE_CREATION_REQUEST)
    return model


def _operations(given: Json) -> list[Json]:
    """Takes the operations out of a PatchOp, with their keys and `op` in lower case."""
    operations, schemas = _take(given, "operations"), _take(dict(given), "schemas")
    if not isinstance(schemas, list) or PatchOp.__schema__ not in schemas:
        raise _bad_syntax(f"schemas must hold {PatchOp.__schema__}")
    if not isinstance(operations, list) or not 0 < len(operations) <= MOST_OPERATIONS:
        raise _bad_syntax(f"Operations must be a list of 1 to {MOST_OPERATIONS:,} objects")
    read = []
    for given_operation in operations:
        if not isinstance(given_operation, dict):
            raise _bad_syntax("an operation must be an object")
        operation = {key.lower(): value for key, value in given_operation.items()}
        operation["op"] = str(operation.get("op")).lower()
        if operation["op"] not in ("add", "replace", "remove"):
            raise _bad_syntax("op must be add, replace or remove")
        if not isinstance(operation.get("path"), str | None):
            raise ScimError(400, "invalidPath", "a path must be a string")
        read.append(operation)
    return read


def _patched(old: Resource, given: Json, operations: list[Json]) -> Model:
    model, resource = MODELS[old.kind], model_of(old, _BASE_URL)
    operations = [part for operation in operations for part in _split(operation)]
    _require_small(operations)
    if operations:
        message = given | {"Operations": [_standard(model, one) for one in operations]}
        patch: Any = PatchOp.__class_getitem__(model)
        patch.model_validate(message, scim_ctx=Context.RESOURCE_PATCH_REQUEST).patch(resource)
    return resource


def _split(operation: Json) -> list[Json]:
    """Makes an operation of each key that has a filter, since the library would drop that key."""
    if operation.get("path") or not isinstance(value := operation.get("value"), dict):
        return [operation]
    keys = [key for key in value if "[" in key]
    return [operation, *(operation | {"path": key, "value": value.pop(key)} for key in keys)]


def _standard(model: Any, operation: Json) -> Json:
    """Rewrites Entra's own forms of an operation, and refuses a path that names nothing."""
    if not (text := operation.get("path")):
        return operation
    filters.require_small(text, "invalidPath")
    if re.split(r"[.\[]", text)[0].lower() in _ENTERPRISE and model is not Group:
        text = f"{EnterpriseUser.__schema__}:{text}"
    if text.startswith(f"{_MANAGER}["):
        text = _MANAGER
    path = Path.__class_getitem__(model)(text)
    attribute = None if path.model else path.resolve()
    # An extension that rolegate lacks is ignored, but a misspelt "active" must not be.
    is_foreign = text.lower().startswith("urn:") and not text.lower().startswith(_OWN_SCHEMAS)
    if not (is_foreign or path.model or attribute):
        raise ScimError(400, "invalidPath", f"{names.quoted(text)} is not an attribute")
    is_list = attribute and attribute.is_multivalued and path.value_filter is None
    if operation["op"] == "remove" and not is_list:  # only from a list can a value select
        return {"op": "remove", "path": text}
    return operation | {"path": text}


def _edit_members(members: MemberEdit, operation: Json) -> bool:
    """Moves what an operation does to members into `members`. Returns whether that was all."""
    op, path, value = operation["op"], operation.get("path") or "", operation.get("value")
    if path.lower() in ("", str(Group.__schema__).lower()):
        if op != "remove" and isinstance(value, dict):
            for key in [key for key in value if key.lower().startswith(_MEMBERS)]:
                _edit_members(members, {"op": op, "path": key, "value": value.pop(key)})
        return False
    if not path.lower().startswith(_MEMBERS):
        return False

    if path.lower() not in _MEMBERS:
        filters.require_small(path, "invalidPath")
        selection = Path[Group](path).value_filter
        if op != "remove" or selection is None or not path.endswith("]"):
            raise ScimError(400, "invalidPath", "a member can only be added or removed as a whole")
        members.remove({*filters.members_selected(selection)})
    elif op == "remove" and value is None:
        members.clear()
    elif op == "remove":
        members.remove(_member_ids(value))
    elif "value" not in operation:
        raise Malformed(f"{op} needs a value")
    else:
        if op == "replace":
            members.clear()
        members.add(_member_ids(value))
    return True


def _member_ids(given: object) -> set[str]:
    ids = set()
    for member in given if isinstance(given, list) else [] if given is None else [given]:
        if not isinstance(member, dict) or not isinstance(id := _take(member, "value"), str):
            raise Malformed('each member must be an object such as {"value": "ID"}')
        ids.add(id)
    return ids


def _document(model: Model) -> Json:
    """Returns what is stored of a resource, which never includes a password."""
    unstored = {"schemas", "id", "meta", "groups", "members", "password"}
    document = model.model_dump(exclude=unstored)
    _require_small(document)
    return document


def _draft(name: str, document: Json, unique: str) -> Draft:
    return Draft(name, document, filters.terms_of(document), filters.term(unique, document[unique]))


def _name(user: Json) -> str:
    parts = user.get("name", {})
    joined = " ".join(filter(None, (parts.get("givenName"), parts.get("familyName"))))
    return _label(user.get("displayName") or parts.get("formatted") or joined)


def _email(user: Json) -> str:
    """Returns the primary address, or else the one at work, or else the first."""
    emails = [email for email in user.get("emails", ()) if email.get("value")]
    emails.sort(key=lambda email: (not email.get("primary"), email.get("type") != "work"))
    return _label(emails[0]["value"]) if emails else ""


def _label(text: str) -> str:
    """Makes text fit for lists. Refusing an odd name could lose the deactivation beside it."""
    text = " ".join(text.split())[: limits.NAME]
    with suppress(Malformed):
        return names.display_name(text)
    return printable(text, limits.NAME)[: limits.NAME]


def _require_small(value: object) -> None:
    if len(json.dumps(value, ensure_ascii=False)) > 2 * BODY_BYTES:
        raise ScimError(413, "", "the resource is too large")
    waiting = [value]
    while waiting:
        if isinstance(one := waiting.pop(), list | dict):
            if len(one) > MOST_VALUES:
                raise Malformed(f"a list or an object is over the limit of {MOST_VALUES} items")
            waiting += one.values() if isinstance(one, dict) else one


def _take(given: Json, *spellings: str) -> Any:
    """Removes an attribute, whose name may be in any letter case, and returns its value."""
    found = [given.pop(key) for key in [*given] if key.lower() in spellings]
    if len(found) > 1:
        raise _bad_syntax(f"{spellings[0]} is given twice")
    return found[0] if found else None


def _bad_syntax(detail: str) -> ScimError:
    return ScimError(400, "invalidSyntax", detail)
