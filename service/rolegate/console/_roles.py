"""The table of roles and permissions, and the pages that create and edit a role."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from starlette.responses import Response

from rolegate.client.paging import MAX_PAGE_SIZE, all_pages
from rolegate.console._forms import FormError, read_grant, required, text
from rolegate.console._review import Change, EditPage, fingerprint
from rolegate.console._screen import Screen
from rolegate.console._words import ROLE, labels_of
from rolegate.pages.serving import Form
from rolegate.v1.admin_pb2 import Role
from rolegate.v1.analysis_pb2 import GetMatrixResponse, MatrixEntry

_COLUMNS = 8


async def roles_page(screen: Screen) -> Response:
    paging = screen.paging()
    matrix = await screen.search("GetMatrix", **paging.fields(_COLUMNS)) or GetMatrixResponse()
    return screen.render("roles.html", paging=paging, **_catalog(paging.note(matrix)))


class NewRolePage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        if "roles" not in screen.access.tasks:
            return screen.refuse("Your role does not let you create roles.")
        matrix = await screen.ask("GetMatrix", page_size=1)
        return screen.render("new_role.html", status, typed=typed or Form(), **_catalog(matrix))

    async def read(self, screen: Screen, form: Form) -> Change:
        name = required(form, "name", "Give the role a name.")
        for other in await all_definitions(screen):
            if other.name != name and other.name.casefold() == name.casefold():
                raise FormError(
                    f"There is a role {other.name}. Choose a name that is less like it."
                )
        there = screen.url("role", name=name)
        return Change(f"Create the role {name}?", "CreateRole", _definition(form, name), there)


class RolePage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        name = screen.param("name")
        request = screen.request("GetMatrix", search=name)
        matrix = await all_pages(screen.admin.send, request, "roles")
        role = next((role for role in matrix.roles if role.name == name), None)
        if role is None:
            why = f"This {screen.access.workspace_noun} has no such role. It may have been deleted."
            return screen.refuse(why, 404)
        definitions, paging, grants = await all_definitions(screen), screen.paging(), []
        own, shared = own_and_shared(screen, definitions, name)
        includes = sorted({*own.includes, *shared.includes})
        if screen.object_kinds:
            grants = await screen.items(paging, "ListObjects", "objects", user=ROLE + name)
            await screen.offer()
        action = typed.get("action", "") if typed else ""
        stored = [("permission", permission) for permission in own.permissions]
        stored += [("include", included) for included in own.includes]
        kept = typed if typed and action == "define" else None
        return screen.render(
            "role.html",
            status,
            role=role,
            own=own,
            includes=includes,
            kinds=screen.object_kinds,
            grants=grants,
            paging=paging,
            giving=with_objects(definitions, includes),
            editable=screen.may_change("roles") and name in (r.name for r in screen.access.roles),
            action=action,
            typed=typed or Form(),
            definition=kept or Form(stored),
            seen=kept.get("seen", "") if kept else _seen(own),
            including=sorted({one.name for one in definitions if name in one.includes}),
            **await _holders(screen, name),
            **_catalog(matrix),
        )

    async def present(self, screen: Screen) -> str:
        own, _ = own_and_shared(screen, await all_definitions(screen), screen.param("name"))
        return _seen(own)

    async def read(self, screen: Screen, form: Form) -> Change:
        name = screen.param("name")
        here = screen.url("role", name=name)
        if form.get("action") in ("grant", "revoke"):
            fields = read_grant(form) | {"user": ROLE + name}
            if "access" in fields:
                return Change(f"Grant this to the role {name}?", "GrantObject", fields, here)
            return Change(f"Take this from the role {name}?", "RevokeObject", fields, here, True)
        is_shared = bool(own_and_shared(screen, await all_definitions(screen), name)[1].name)
        if form.get("action") == "define":
            fields = _definition(form, name) | {"in_addition": is_shared}
            question = f"Change the role {name}?"
            return Change(question, "UpdateRole", fields, here, seen=form.get("seen", ""))
        if form.get("action") != "delete":
            raise FormError("That is not something that this page can do.")
        if is_shared:
            question = f"Remove what this {screen.access.workspace_noun} adds to {name}?"
            return Change(question, "DeleteRole", {"name": name}, here, removes=True)
        fields = {"name": name, "move_members_to": text(form, "heir")}
        question = f"Delete the role {name}?"
        return Change(question, "DeleteRole", fields, screen.url("roles"), removes=True)


async def _holders(screen: Screen, role: str) -> dict[str, Any]:
    people_paging, groups_paging = screen.paging("people_"), screen.paging("groups_")
    people = await screen.items(people_paging, "ListMembers", "members", role=role)
    groups = []
    if screen.access.has_groups:
        fields = {"role": role, "omit_members": True}
        groups = await screen.items(groups_paging, "ListGroups", "groups", **fields)
    return {
        "people": people,
        "people_paging": people_paging,
        "changeable": await screen.changeable([one.user for one in people]),
        "groups": groups,
        "groups_paging": groups_paging,
    }


async def all_definitions(screen: Screen) -> list[Role]:
    request = screen.request("ListRoles", page_size=MAX_PAGE_SIZE)
    return list((await all_pages(screen.admin.send, request, "roles")).roles)


def with_objects(definitions: Sequence[Role], names: Iterable[str]) -> list[Role]:
    """Returns the definitions that give objects, of these roles and of all that they include."""
    includes: defaultdict[str, list[str]] = defaultdict(list)
    for role in definitions:
        includes[role.name] += role.includes
    reached, pending = set(), list(names)
    while pending:
        reached.add(name := pending.pop())
        pending += includes.pop(name, ())
    return [role for role in definitions if role.object_count and role.name in reached]


def own_and_shared(screen: Screen, definitions: Sequence[Role], name: str) -> tuple[Role, Role]:
    """Returns the workspace's own definition of the role and the shared one, or empty Roles."""
    found = {role.workspace: role for role in definitions if role.name == name}
    return found.get(screen.workspace, Role()), found.get("*", Role())


def _seen(role: Role) -> str:
    """Leaves out the role's objects, which its form does not replace."""
    return fingerprint(Role(permissions=role.permissions, includes=role.includes))


def _definition(form: Form, name: str) -> dict[str, Any]:
    permissions, includes = form.getlist("permission"), form.getlist("include")
    if not (permissions or includes):
        raise FormError("Choose at least one permission, or a role to include.")
    return {"name": name, "permissions": permissions, "includes": includes}


def _catalog(matrix: GetMatrixResponse) -> dict[str, Any]:
    """Returns the template values that give each permission's label and its tools."""
    opened: defaultdict[str, list[MatrixEntry]] = defaultdict(list)
    approved_by: defaultdict[str, list[MatrixEntry]] = defaultdict(list)
    for entry in matrix.entries:
        for permission in entry.requires or [""]:
            opened[permission].append(entry)
        for permission in entry.approval.by:
            approved_by[permission].append(entry)
    labels = labels_of(matrix.permissions)
    return {"matrix": matrix, "opened": opened, "approved_by": approved_by, "labels": labels}
