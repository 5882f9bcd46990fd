"""The access that a person can give an app, which never exceeds their roles, and their choice."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from rolegate.client.interface import AccountClient
from rolegate.client.paging import all_pages
from rolegate.mcp._failures import SUSPENDED
from rolegate.mcp.guard.lists import in_batches
from rolegate.pages.serving import Form
from rolegate.v1 import account_pb2 as pb
from rolegate.v1 import policy_pb2
from rolegate.v1.oauth_pb2 import Authorization
from rolegate.v1.policy_pb2 import Caller, WhoAmIRequest, WhoAmIResponse

MOST_WORKSPACES = 100
_AT_ONCE = 16


@dataclass(frozen=True, slots=True)
class Permission:
    name: str
    label: str
    read_only: bool
    workspaces: list[str]  # where the person holds it
    tools: dict[str, list[str]]  # each tool that needs it, with the labels of its other needs


@dataclass(frozen=True, slots=True)
class Bundle:
    """A preset on the form, such as "Read only", with the tools that it allows."""

    permissions: list[Permission]
    tools: list[str]


@dataclass(frozen=True, slots=True)
class Choice:
    """What the person selected on the form."""

    workspaces: Sequence[str]
    access: str  # "all", "read" or "some"
    permissions: Collection[str] = ()  # for "some"

    @classmethod
    def of(cls, form: Form) -> "Choice":
        workspaces = list(dict.fromkeys(form.getlist("workspace")))
        permissions = set(form.getlist("permission"))
        return cls(workspaces, form.get("access", ""), permissions)


class BadChoice(Exception):
    """The choice is invalid. The argument is a key of `complaint` in macros.html."""


class Offer:
    """The permissions that a person's roles give them, limited to `ceiling` if there is one.

    A suspension hides their role. So that they can still narrow an app, `if_suspended` then stands
    in for its permissions.
    """

    def __init__(
        self,
        roles: Mapping[str, WhoAmIResponse],
        ceiling: Collection[str] | None,
        if_suspended: Collection[policy_pb2.Permission] = (),
        prefix: str = "",  # of the tools to show
    ) -> None:
        self.suspended = [name for name, me in roles.items() if me.refusal.code == SUSPENDED]
        permissions = {
            name: if_suspended if name in self.suspended else me.permissions
            for name, me in roles.items()
        }
        self.workspaces = {name: list(me.roles) for name, me in roles.items()}
        self.positions = {name: position for position, name in enumerate(roles)}
        self.limited = ceiling is not None
        self._tools = {
            tool.name: list(tool.requires)
            for me in roles.values()
            for tool in me.tools
            if tool.name.startswith(prefix)
        }
        self.tool_workspaces: dict[str, list[str]] = {}  # where the person may use each tool
        self._renamed = {
            old: p.name for some in permissions.values() for p in some for old in p.former_names
        }
        ceiling = None if ceiling is None else self.by_new_names(ceiling)
        held: dict[str, Permission] = {}
        for workspace, me in roles.items():
            for listed in me.tools:
                self.tool_workspaces.setdefault(listed.name, []).append(workspace)
            for p in permissions[workspace]:
                if ceiling is None or p.name in ceiling:
                    held.setdefault(p.name, Permission(p.name, p.label, p.read_only, [], {}))
                    held[p.name].workspaces.append(workspace)
        for tool in self._opened_by(held):
            for name in (needs := self._tools[tool]):
                held[name].tools[tool] = [held[other].label for other in needs if other != name]

        self.all = Bundle(list(held.values()), self._opened_by(held))
        reading = {name: p for name, p in held.items() if p.read_only}
        # A role may gain write permissions later, so "read only" equals "all" only under a ceiling.
        distinct = reading and not (self.limited and len(reading) == len(held))
        self.read = Bundle(list(reading.values()), self._opened_by(reading)) if distinct else None

    @property
    def reading_opens_no_tool(self) -> bool:
        """Whether the role opens tools and "Read only" opens none, as with a drafted catalog."""
        opens = any(p.tools for p in self.all.permissions)
        return bool(opens and self.read and not any(self._tools[t] for t in self.read.tools))

    def by_new_names(self, permissions: Iterable[str]) -> set[str]:
        """Returns the permissions' current names. An apply may rename some while a form is open."""
        return {self._renamed.get(name, name) for name in permissions}

    def scopes(self, choice: Choice) -> list[str] | None:
        """Returns the chosen permissions, or None for the whole role. Raises BadChoice."""
        if not choice.workspaces:
            raise BadChoice("no_workspace")
        if len(choice.workspaces) > MOST_WORKSPACES:
            raise BadChoice("too_many_workspaces")
        if not self.workspaces.keys() >= set(choice.workspaces):
            raise BadChoice("not_offered")
        if choice.access == "all":
            return None
        if choice.access == "read":
            wanted = {p.name for p in self.all.permissions if p.read_only}
        elif choice.access == "some":
            wanted = self.by_new_names(choice.permissions)
        else:
            raise BadChoice("not_offered")
        if not wanted <= {p.name for p in self.all.permissions}:
            raise BadChoice("not_offered")
        return self.held(choice.workspaces, wanted)

    def access_of(self, workspaces: Collection[str], scopes: Collection[str] | None) -> str:
        """Returns the `Choice.access` that would grant exactly these scopes again."""
        if scopes is None:
            return "all"
        here = self._held_in(workspaces)
        given = [p for p in here if p.name in scopes]
        if self.read and given and given == [p for p in here if p.read_only]:
            return "read"
        return "all" if self.limited and given and given == here else "some"

    def held(self, workspaces: Collection[str], among: Collection[str]) -> list[str]:
        """Returns those of `among` that the person holds in these workspaces. Raises BadChoice."""
        among = self.by_new_names(among)
        if found := [p.name for p in self._held_in(workspaces) if p.name in among]:
            return found
        raise BadChoice("no_permission")

    def _held_in(self, workspaces: Collection[str]) -> list[Permission]:
        return [p for p in self.all.permissions if not set(p.workspaces).isdisjoint(workspaces)]

    def _opened_by(self, permissions: Collection[str]) -> list[str]:
        return [tool for tool, needs in self._tools.items() if all(p in permissions for p in needs)]


async def needed_by(client: AccountClient, user: str, workspace: str, prefix: str) -> set[str]:
    """Returns the permissions needed by the user's tools, prompts and resources with a prefix."""
    request = policy_pb2.ListAllowedToolsRequest(caller=Caller(user=user), workspace=workspace)
    allowed = await client.call(client.policy.ListAllowedTools, request)
    entries = *allowed.tools, *allowed.prompts, *allowed.resources
    return {name for entry in entries if entry.name.startswith(prefix) for name in entry.requires}


async def roles_in(
    client: AccountClient, user: str, workspaces: Iterable[str]
) -> dict[str, WhoAmIResponse]:
    """Returns the user's WhoAmI answer for each of the workspaces."""

    async def ask(workspace: str) -> WhoAmIResponse:
        request = WhoAmIRequest(
            caller=Caller(user=user), workspace=workspace, omit_memberships=True, omit_grants=True
        )
        return await client.call(client.policy.WhoAmI, request)

    names = list(dict.fromkeys(workspaces))
    return {name: me async for name, me in in_batches(ask, names, _AT_ONCE, user)}


async def approvals_of(client: AccountClient, user: str) -> dict[str, pb.ConnectedApp]:
    send = partial(client.call, client.accounts.ListConnectedApps)
    listed = await all_pages(send, pb.ListConnectedAppsRequest(user=user), "apps")
    return {approval.app: approval for approval in listed.apps}


def scopes_of(holder: pb.ConnectedApp | Authorization) -> list[str] | None:
    return list(holder.scopes.permissions) if holder.HasField("scopes") else None
