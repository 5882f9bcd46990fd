"""Every refusal's words. A model reads them, so each says enough to explain and stop."""

from collections.abc import Sequence
from functools import lru_cache

from rolegate.model.addresses import READ
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog, Entry, Kind
from rolegate.model.decision import Obstacle, Refusal
from rolegate.model.names import printable, quoted
from rolegate.model.request import AddressUse

INVALID_TOKEN = Refusal("invalid_token", "this key or token is unknown, expired or revoked")
APP_NOT_APPROVED = Refusal(
    "app_not_approved", "you have not approved this app, or the approval has ended"
)


def workspace_not_allowed(catalog: Catalog, caller: Caller) -> Refusal:
    sentence = f"this {_credential(caller)} may not be used in this {catalog.workspace_noun}"
    return Refusal("workspace_not_allowed", sentence)


def unknown_tool(kind: Kind, name: str) -> Refusal:
    return Refusal("unknown_tool", f"there is no {kind} named {quoted(name)}")


def not_a_member(catalog: Catalog) -> Refusal:
    return Refusal("not_a_member", f"you are not a member of this {catalog.workspace_noun}")


def missing_permission(catalog: Catalog, roles: tuple[str, ...], missing: Sequence[str]) -> Refusal:
    label = catalog.permissions[missing[0]]
    return _missing_permission(catalog.workspace_noun, roles, tuple(missing), label)


@lru_cache(maxsize=4096)
def _missing_permission(
    noun: str, roles: tuple[str, ...], missing: tuple[str, ...], label: str
) -> Refusal:
    verb = "does" if len(roles) == 1 else "do"
    sentence = f'{_your_roles(noun, roles)}, which {verb} not include "{label}"'
    return Refusal("missing_permission", sentence, roles, missing[0], missing)


def missing_scope(
    catalog: Catalog, caller: Caller, roles: tuple[str, ...], missing: Sequence[str]
) -> Refusal:
    held = _which_includes(catalog, roles, missing[0])
    sentence = f"{held}, but this {_credential(caller)} does not"
    return Refusal("missing_scope", sentence, roles, missing[0], tuple(missing))


def address_required(roles: tuple[str, ...], entry: Entry, absent: Sequence[str]) -> Refusal:
    which = _listed([f'"{argument}"' for argument in absent])
    sentence = (
        f"the argument {which} must name an address"
        if len(absent) == 1
        else f"the arguments {which} must each name an address"
    )
    bound = tuple(argument for argument, _ in entry.addresses)
    return Refusal("address_required", sentence, roles, arguments=bound)


def invalid_address(roles: tuple[str, ...], use: AddressUse) -> Refusal:
    argument, value = use.argument, use.given
    where = f'the argument "{argument}"' if argument else "a resolved address"
    if isinstance(value, str):
        sentence = f"{where} holds {quoted(value)}, which is not exactly one address"
    else:
        sentence = f"{where} must be an address or a list of addresses"
    return Refusal("invalid_address", sentence, roles, arguments=(argument,) if argument else ())


def address_not_granted(
    catalog: Catalog,
    caller: Caller,
    roles: tuple[str, ...],
    entry: Entry,
    use: AddressUse,
    obstacle: Obstacle,
) -> Refusal:
    argument, address, access = use.argument, use.address or "", use.access
    shown = printable(address, 80)
    if obstacle == "not on the allowlist":
        sentence = f"this {_credential(caller)} may not use the address {shown}"
    elif obstacle == "read only":
        sentence = f"the address {shown} is granted to you for reading only"
    else:
        purpose = " for reading" if access == READ else ""
        sentence = f"the address {shown} is not granted to you{purpose}"
    permission = entry.requires[0] if entry.requires else ""
    if permission:
        sentence = f"{_which_includes(catalog, roles, permission)}, but {sentence}"
    arguments = (argument,) if argument else ()
    return Refusal(
        "address_not_granted", sentence, roles, permission, (), address, access, arguments
    )


def _credential(caller: Caller) -> str:
    return caller.credential.kind if caller.credential else "token"


def _which_includes(catalog: Catalog, roles: tuple[str, ...], permission: str) -> str:
    verb = "includes" if len(roles) == 1 else "include"
    label = catalog.permissions[permission]
    return f'{_your_roles(catalog.workspace_noun, roles)}, which {verb} "{label}"'


def _your_roles(noun: str, roles: tuple[str, ...]) -> str:
    if len(roles) == 1:
        return f"your role in this {noun} is {roles[0]}"
    return f"your roles in this {noun} are {_listed(roles)}"


def _listed(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
