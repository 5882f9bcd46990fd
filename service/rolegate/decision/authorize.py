"""Decides what a workspace's own admin may see and change. admin.proto lists the same rules.

A subject is a user or "group:NAME". A peer is a subject who has no permission that the caller
lacks. These functions are for requests with `on_behalf_of`; the admin token is not limited.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, cached_property

from rolegate.common import plain_words
from rolegate.decision import refusals
from rolegate.decision.decide import caller_refusal, entry_refusal
from rolegate.decision.member import Member
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER, Right, Rights, WorkspaceRights, only_in
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model import limits
from rolegate.model.callers import Caller
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import Catalog, Entry, Task
from rolegate.model.decision import Refusal, Refused
from rolegate.model.errors import FailedPrecondition
from rolegate.model.names import ANY, GROUP_PREFIX, is_group, quoted
from rolegate.model.naming_errors import concerning
from rolegate.model.objects import within_allowlist
from rolegate.model.rules import Definition, Grant, GroupMembership, Holding, Membership, Rule

_OWNERS = 20  # how many are read, to show that a suspension leaves an owner


def task_refusal(
    policy: PolicyView, caller: Caller, workspace: str, task: Task | None
) -> Refusal | None:
    """Returns why the caller may not do the task there. With no task, any member passes."""
    catalog = policy.catalog
    if workspace == ANY:
        return refusals.shared_by_all(catalog)
    if refusal := caller_refusal(policy, caller, workspace):
        return refusal
    if (member := policy.member_for(caller, workspace)) is None:
        return refusals.not_a_member(catalog)
    if task is None:
        return None
    if (permission := catalog.admin.permissions.get(task)) is None:
        return refusals.task_closed(catalog, task)
    return _permission_refusal(catalog, caller, member.role_set(), permission)


def authorize(
    policy: PolicyView, caller: Caller, workspace: str, task: Task | None, *, peer: str = ""
) -> None:
    """Raises Refused unless the caller may do the task there, and to `peer` if one is named."""
    if refusal := task_refusal(policy, caller, workspace, task):
        raise Refused(refusal)
    if peer:
        AdminRights(policy, caller, workspace, [peer]).require_peer(peer)


def is_peer(policy: PolicyView, caller: Caller, workspace: str, subject: str) -> bool:
    return AdminRights(policy, caller, workspace, [subject]).is_peer(subject)


def authorize_edit(
    admin: "AdminRights",
    edited: Workspace,
    added: Set[Rule],
    removed: Set[Rule],
    parts: Collection[tuple[str, Set[Rule], Set[Rule]]] = (),
) -> None:
    """Raises Refused if an edit reaches beyond the admin's own rights.

    `edited` is the workspace with the edit made. Both it and `admin` must cover every subject whose
    access the edit changes. If the edit unites several changes, `parts` has the subject of each,
    with what it adds and removes. A line then replaces only those that its own part removes, or an
    admin could trade an address that they lack for a group that has it.
    """
    before = admin.current
    after = WorkspaceRights(before.catalog, edited, before.now)
    if roles := {rule.role for rule in added | removed if isinstance(rule, Definition)}:
        _require_few_roles(before.workspace, edited)
        _require_role_edits(admin, after, roles)
        _require_role_of_peers(admin, after)
    lines, named = _ChangedLines(admin, after), {subject for subject, *_ in parts}
    for whom, *part in parts or [("", added, removed)]:
        given, taken = map(_by_subject, part)
        for subject in cancellable(sorted(given.keys() | taken.keys())):
            admin.require_peer(subject)
            with concerning(whom, named):
                lines.require(subject, given[subject], taken[subject])
    _require_dormant_grants(admin, after)
    if admin.asserted_groups:
        _require_nothing_stored_for_self(admin, after)


def require_owner(admin: "AdminRights", edited: Workspace) -> None:
    """Raises Refused if an edit removes the workspace's last permanent owner.

    A group that has the owner's role may have nobody in it, so it cannot replace a person. Nor can
    someone who is suspended.
    """
    catalog, workspace = admin.current.catalog, admin.current.workspace
    if (role := catalog.admin.owner_role) not in workspace.roles():
        raise FailedPrecondition(
            f"the catalog's owner_role {quoted(role)} is not a role",
            plain=f"the owners' role {role} does not exist, which only the operator can put right",
        )
    people, groups = workspace.permanent_holders(role)
    people_left, groups_left = edited.permanent_holders(role)
    none_left = not people_left and (people or (groups and not groups_left))
    if none_left or (
        any(map(admin.is_active, people)) and not any(map(admin.is_active, people_left))
    ):
        raise Refused(refusals.last_owner(catalog, admin.roles))


def concerned_by_suspension(policy: Policy, workspace: str) -> list[str]:
    """Returns some active owners, and an assertable group for each set of roles that one gives."""
    index, directory = policy.workspace(workspace), policy.directory
    owners, _ = index.permanent_holders(policy.catalog.admin.owner_role)
    active = sorted(owner for owner in owners if not directory.suspension(workspace, owner))
    assertable = sorted(directory.assertable(workspace, index.groups.by_name), reverse=True)
    groups = {Member(index, "", [name], None).roles: GROUP_PREFIX + name for name in assertable}
    return [*active[:_OWNERS], *groups.values()]


def authorize_suspension(
    policy: PolicyView,
    caller: Caller,
    workspace: str,
    user: str,
    others: Collection[str],
    *,
    resuming: bool,
) -> None:
    """Raises Refused unless the caller could remove the user.

    `others` are from `concerned_by_suspension`.
    """
    authorize(policy, caller, workspace, "members")
    admin = AdminRights(policy, caller, workspace, [user, *others])
    admin.require_peer(user)
    permanent, _ = admin.current.workspace.permanent_holders(policy.catalog.admin.owner_role)
    owners = set(filter(admin.is_active, permanent & {user, *others}))

    # A suspension also stops the groups that a front end asserts, and anyone may be in those. A
    # member is judged by their known roles, but only while there is an owner who could undo it.
    if not (owners and admin.current.roles(user)):
        for group in filter(is_group, others):
            whom = f"{user}, who may be in {plain_words.subject(group)}"
            admin.require_roles(admin.current.roles(group), whom)
    if not (resuming or owners - {user}) and (owners or user == caller.user):
        raise Refused(refusals.last_owner(policy.catalog, admin.roles))


class AdminRights:
    """What a caller holds in a workspace, which is the most that they can give or take away.

    `subjects` are the other users and groups that it will be asked about. With
    `unsafe_ignore_grants` it sees only what it needs to judge roles, so it must judge no grant,
    group or change.
    """

    def __init__(
        self,
        policy: PolicyView,
        caller: Caller,
        workspace: str,
        subjects: Iterable[str] = (),
        *,
        unsafe_ignore_grants: bool = False,
    ) -> None:
        index = policy.workspace_for(workspace, caller.user, *subjects)
        member = policy.member_for(caller, workspace)
        self.caller = caller
        self.roles = member.roles if member else ()
        asserted = policy.directory.assertable(workspace, caller.groups)
        self.asserted_groups = [name for name in asserted if name in index.groups.by_name]
        now = policy.at or datetime.now(UTC)
        with_grants = not unsafe_ignore_grants or index.definitions.has_objects
        self.current = WorkspaceRights(policy.catalog, index, now, with_grants)
        self._catalog, self._directory = policy.catalog, policy.directory
        self._role_set = member.role_set() if member else None
        self._covered_roles: set[tuple[str, ...]] = set()
        self._held: dict[Right, datetime | None] = {}

    def permanent_rights(self) -> list[Right]:
        """Returns what they can put in a role or a grant, since neither of those has an end."""
        return [right for right, end in self.own.ends.items() if end == FOREVER]

    def latest_end(self, line: Holding) -> datetime | None:
        """Returns the latest end with which they can give a role or a group, if they can at all."""
        return self.latest_end_of(self.current.rights([line]).ends.items())

    def latest_end_of(self, rights: Iterable[tuple[Right, datetime]]) -> datetime | None:
        latest = FOREVER
        for right, end in rights:
            if (until := self.held_until(right)) is None:
                return None
            if until < end:
                latest = min(latest, until)
        return latest

    def held_until(self, right: Right) -> datetime | None:
        if right not in self._held:  # many roles and members share the same objects
            self._held[right] = self.own.until(right)
        return self._held[right]

    def is_active(self, user: str) -> bool:
        return self._directory.suspension(self.current.workspace.name, user) is None

    def is_peer(self, subject: str) -> bool:
        return self._first_lack(self.current.roles(subject)) is None

    def require_peer(self, subject: str) -> None:
        self.require_roles(self.current.roles(subject), subject)

    def require_roles(self, roles: tuple[str, ...], holder: str) -> None:
        """Raises Refused unless they have every permission of these roles at present."""
        if lack := self._first_lack(roles):
            which = "who" if holder in self.current.workspace.people else "which"
            action = f"change {plain_words.subject(holder)}, {which} has it"
            raise Refused(refusals.beyond_own_access(lack, action))

    def require_rights(
        self, rights: Iterable[tuple[Right, datetime]], action: str, context: str = ""
    ) -> None:
        """Raises Refused unless they hold each right at least until the end that goes with it."""
        for right, end in rights:
            if (until := self.held_until(right)) is not None and until >= end:
                continue
            if until is not None:
                lack = refusals.held_for_a_time(self._catalog, self.roles, right, until)
                action += " for longer"
            elif right.kind:
                lack = refusals.object_not_held(self.caller, self.roles, right)
            else:  # if nothing is lacking, their role has ended within this very call
                lack = self._lack(right.name) or refusals.not_a_member(self._catalog)
            raise Refused(refusals.beyond_own_access(lack, action + context))

    @cached_property
    def own(self) -> Rights:
        """Their roles' permissions within their scopes, and their grants within any allowlist."""
        caller, current = self.caller, self.current
        held = current.rights(self._lines, self.member_until)
        allowlist = caller.credential.addresses if caller.credential else None
        own = Rights(self._catalog, current.now, caller.user)
        for right, end in held.ends.items():
            if right.kind or not self._lack(right.name):
                for name in within_allowlist(right.kind, right.name, allowlist):
                    own.add(right._replace(name=name), end)
        return own

    @property
    def member_until(self) -> datetime:
        return self.current.member_until(self._lines)

    @cached_property
    def _lines(self) -> list[Rule]:
        user, here = self.caller.user, self.current.workspace.name
        asserted = (GroupMembership(user, name, here) for name in self.asserted_groups)
        return [*self.current.lines_of(user), *asserted]

    def _first_lack(self, roles: tuple[str, ...]) -> Refusal | None:
        if roles in self._covered_roles:
            return None
        lack = next(filter(None, map(self._lack, self.current.permissions(roles))), None)
        if lack is None:
            self._covered_roles.add(roles)
        return lack

    def _lack(self, permission: str) -> Refusal | None:
        return _permission_refusal(self._catalog, self.caller, self._role_set, permission)


def _permission_refusal(
    catalog: Catalog, caller: Caller, held: RoleSet | None, permission: str
) -> Refusal | None:
    """Returns why the caller does not have a permission, which may be "*", at present."""
    if permission != ANY or held is None:
        return entry_refusal(catalog, caller, held, Entry("", (permission,)))
    if held.way_to(ANY) and caller.scopes is None:
        return None
    return refusals.not_every_permission(caller, held.roles, bool(held.way_to(ANY)))


def _require_few_roles(before: Workspace, after: Workspace) -> None:
    """Limits custom roles, since each edit compares them all."""
    old, new = (workspace.definitions.rules(workspace.name) for workspace in (before, after))
    for most, what, was, count in (
        (limits.CUSTOM_ROLES, "roles", len({r.role for r in old}), len({r.role for r in new})),
        (limits.CUSTOM_ROLE_LINES, "rules that define roles", len(old), len(new)),
    ):
        if count > max(most, was):
            raise FailedPrecondition(f"a workspace's admins can make at most {most:,} {what}")


def _require_role_edits(admin: AdminRights, after: WorkspaceRights, edited: Set[str]) -> None:
    """Compares every role, since an edit to one also changes the roles that include it."""
    before = admin.current
    roles = before.workspace.roles() | after.workspace.roles()
    for role in cancellable(sorted(roles, key=lambda role: (role not in edited, role))):
        old, new = before.permissions((role,)), after.permissions((role,))
        if role in edited or not set(old) <= set(new):
            admin.require_roles((role,), f"the role {role}")
        gained = ((Right(name), FOREVER) for name in new if name not in old)
        admin.require_rights(gained, f"give it to the role {role}")
        admin.require_rights(_objects_beyond(after, before, role), f"give it to the role {role}")


def _objects_beyond(
    state: WorkspaceRights, other: WorkspaceRights, role: str
) -> Iterator[tuple[Right, datetime]]:
    """Yields the objects that a role has in one state, and that nothing replaces in the other.

    A role that comes into being gains all of its objects, even those of rows that were there.
    """
    some, others = state.objects(role), other.objects(role)
    if found := only_in(some, others):
        yield from state.holding(found).beyond(other.holding(only_in(others, some)))


def roles_deprived(admin: AdminRights, after: WorkspaceRights) -> set[str]:
    """Returns the roles that lose an object which the admin could not give back."""
    before = admin.current
    return {
        role
        for role in cancellable(before.workspace.roles())
        if any(admin.held_until(lost) is None for lost, _ in _objects_beyond(before, after, role))
    }


def _require_role_of_peers(admin: AdminRights, after: WorkspaceRights) -> None:
    """To take from a role what the admin could not give back, all who have it must be peers.

    Otherwise an admin could take a folder away from an owner, who has it by way of a lesser role.
    """
    if deprived := roles_deprived(admin, after):
        for role in sorted(deprived):
            admin.require_roles((role,), f"the role {role}")
        for subject in cancellable(sorted(admin.current.workspace.subjects())):
            if not deprived.isdisjoint(admin.current.roles(subject)):
                admin.require_peer(subject)


class _ChangedLines:
    """Judges the lines that users and groups gain and lose, and does shared work once."""

    def __init__(self, admin: AdminRights, after: WorkspaceRights) -> None:
        self._admin, self._before, self._after = admin, admin.current, after
        self._latest_end = cache(self._latest_end_in_place_of)  # many subjects change alike
        self._deprives = cache(self._is_deprived)
        self._valid_lines = cache(lambda subject: {*admin.current.workspace.rules_of([subject])})
        self._require_peers_in = cache(self._require_peers_in_group)

    def require(self, subject: str, given: list[Rule], taken: list[Rule]) -> None:
        is_person = subject in self._before.workspace.people
        if given or not is_person:
            replaced = self._valid_lines(subject).intersection(taken) if taken else set()
            self._require_held(given, replaced)
            if not is_person and self._deprives(_anyones(given), _anyones(replaced)):
                self._require_peers_in(subject.removeprefix(GROUP_PREFIX))

    def _is_deprived(self, given: frozenset[Rule], replaced: frozenset[Rule]) -> bool:
        """To take from a group an object that the admin lacks, all in it must be peers.

        Otherwise an admin could take an address away from an owner by way of a group, or its role.
        """
        if not replaced:
            return False
        lost = self._before.rights(replaced).beyond(self._after.rights(given))
        return any(right.kind and self._admin.held_until(right) is None for right, _ in lost)

    def _require_peers_in_group(self, name: str) -> None:
        for user in self._people_by_group[name]:
            self._admin.require_peer(user)

    @cached_property
    def _people_by_group(self) -> defaultdict[str, list[str]]:
        workspace, people = self._before.workspace, defaultdict(list)
        for user in cancellable(sorted(workspace.people)):
            for name in Member(workspace, user, (), self._before.now).groups:
                people[name].append(user)
        return people

    def _require_held(self, given: list[Rule], replaced: Set[Rule]) -> None:
        """The admin must hold whatever new lines give beyond the lines that they replace.

        So an admin whose own role ends next week can still demote a permanent Member to Viewer.
        """
        had = cache(lambda: self._before.rights(replaced))
        for line in sorted(given, key=lambda line: line.cells()):
            if isinstance(line, Holding) and self._is_surely_allowed(line, replaced):
                continue
            action = "give it"
            if isinstance(line, Membership):
                action = f"give the role {line.role}"
            elif isinstance(line, GroupMembership):
                action = f"put anyone in the group {line.group}"
            self._admin.require_rights(self._after.rights([line]).beyond(had()), action)

    def _is_surely_allowed(self, line: Holding, replaced: Iterable[Rule]) -> bool:
        """Judges a role or a group once, whoever gets it and until when.

        It ignores replaced lines that end sooner than the new one, so False is no refusal yet.
        """
        end = line.until or FOREVER
        holdings = (old for old in replaced if isinstance(old, Holding))
        lasting = frozenset(_endless(old) for old in holdings if (old.until or FOREVER) >= end)
        latest = self._latest_end(_endless(line), lasting)
        return latest is not None and end <= latest

    def _latest_end_in_place_of(self, line: Holding, old: frozenset[Holding]) -> datetime | None:
        had = self._before.rights(old)
        return self._admin.latest_end_of(self._after.rights([line]).beyond(had))


def _endless(line: Holding) -> Holding:
    return replace(line, user="", until=None)


def _anyones(lines: Iterable[Rule]) -> frozenset[Rule]:
    """Returns the lines without their subject, which has no bearing on what they give."""
    return frozenset(replace(one, user="") for one in lines if not isinstance(one, Definition))


def _require_dormant_grants(admin: AdminRights, after: WorkspaceRights) -> None:
    """Grants count only for members, so whoever extends a membership gives its grants too."""
    workspace = after.workspace

    def grants_in(line: Grant | GroupMembership) -> Iterable[Right]:
        """Leaves out the objects of a group's roles, which never lie dormant."""
        lines = [line] if isinstance(line, Grant) else after.lines_of(GROUP_PREFIX + line.group)
        return after.rights(one for one in lines if isinstance(one, Grant)).ends

    @cache
    def held_until(group: str) -> datetime:
        """Judges a group once, however many people are in it."""
        grants = grants_in(GroupMembership("", group, workspace.name))
        return min((admin.held_until(grant) or after.now for grant in grants), default=FOREVER)

    for subject in cancellable(sorted(workspace.subjects())):
        old, new = admin.current.membership_end(subject), after.membership_end(subject)
        for line in workspace.rules_of([subject]) if new > old else ():
            end = min(new, getattr(line, "until", None) or FOREVER)
            if isinstance(line, Membership) or end <= old:
                continue
            if isinstance(line, Grant) or held_until(line.group) < end:
                given = ((grant, end) for grant in grants_in(line))
                action = f"make {plain_words.subject(subject)} a member"
                admin.require_rights(given, action, " while it is granted to them")


def _require_nothing_stored_for_self(admin: AdminRights, after: WorkspaceRights) -> None:
    """An admin who has rights from a group in their sign-in cannot add to their own rules.

    A stored role or grant would outlast their place in that group.
    """
    user, before = admin.caller.user, admin.current
    old, new = (state.rights(state.workspace.rules_of([user])) for state in (before, after))
    if any(new.beyond(old)) or after.membership_end(user) > before.membership_end(user):
        raise Refused(refusals.to_oneself(admin.roles))


def _by_subject(rules: Iterable[Rule]) -> defaultdict[str, list[Rule]]:
    lines: defaultdict[str, list[Rule]] = defaultdict(list)
    for rule in rules:
        if not isinstance(rule, Definition):
            lines[rule.user].append(rule)
    return lines
