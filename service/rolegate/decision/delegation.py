"""What a workspace's own admin may see and change. The rules are listed in admin.proto."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from functools import cached_property

from rolegate.decision import admin_refusals, refusals
from rolegate.decision.decide import credential_refusal, entry_refusal
from rolegate.decision.member import Member
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER, Right, Rights, Valuer
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import overlap
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, Task
from rolegate.model.decision import Refusal, Refused
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.objects import ADDRESS
from rolegate.model.rules import Definition, Grant, GroupMembership, Holding, Membership, Rule


class Delegate:
    """A caller who may do `task` in a workspace. Making one raises Refused, as each method can.

    The policy must be right for the caller, and for everyone who is asked about. With no task, any
    member will do.
    """

    def __init__(self, policy: Policy, caller: Caller, workspace: str, task: Task | None) -> None:
        catalog = self._catalog = policy.catalog
        self._caller, self._now = caller, policy.at or datetime.now(UTC)
        if workspace == ANY:
            raise Refused(admin_refusals.shared_by_all(catalog))
        if refusal := credential_refusal(policy, caller, workspace):
            raise Refused(refusal)
        if (member := policy.member_for(caller, workspace)) is None:
            raise Refused(refusals.not_a_member(catalog))
        self._held, self._place = member.role_set(), policy.workspaces[workspace]
        self._asserted = [name for name in caller.groups if name in self._place.groups.by_name]
        self._before = Valuer(catalog, self._place, self._now)
        self._within_own: set[tuple[str, ...]] = set()  # sets of roles
        if refusal := task and self.task_refusal(task):
            raise Refused(refusal)

    def task_refusal(self, task: Task) -> Refusal | None:
        if (permission := self._catalog.admin.permissions.get(task)) is None:
            return admin_refusals.task_closed(self._catalog, task)
        return self._lack(permission)

    def lasting_rights(self) -> list[Right]:
        """Those that they can put in a role or grant, since neither ends."""
        return [right for right, end in self._own.ends.items() if end == FOREVER]

    def latest_end(self, line: Holding) -> datetime | None:
        """The latest end with which they can give a role or a group. None if they cannot."""
        latest = FOREVER
        for right, end in self._before.rights([line]).ends.items():
            if (until := self._own.until(right)) is None:
                return None
            if until < end:
                latest = min(latest, until)
        return latest

    def require_peer(self, subject: str) -> None:
        """That a user's or a group's permissions lie within the caller's own."""
        self._require_all(self._before.roles(subject), subject)

    def require_change(
        self, changed: Workspace, added: Collection[Rule], removed: Collection[Rule]
    ) -> None:
        """`changed` is the workspace with the change made."""
        after = Valuer(self._catalog, changed, self._now)
        if edited := {rule.role for rule in (*added, *removed) if isinstance(rule, Definition)}:
            self._require_roles(after, edited)
        given, taken = _by_subject(added), _by_subject(removed)
        for subject in sorted(given.keys() | taken.keys()):
            self.require_peer(subject)
            if given[subject]:
                self._require_lines(after, subject, given[subject], set(taken[subject]))
            if subject not in self._place.people:
                self._require_groups_people(subject, taken[subject])
        self._require_idle_grants(after)
        if self._asserted:
            self._require_nothing_for_oneself(after)

    def require_owner(self, after: Workspace) -> None:
        """A group with nobody stored in it may be empty, so it cannot replace a person."""
        role = self._catalog.admin.owner_role
        (people, groups), (people_left, groups_left) = (
            permanent_owners(at, role) for at in (self._place, after)
        )
        if not people_left and (people or (groups and not groups_left)):
            raise Refused(admin_refusals.last_owner(self._catalog, self._held.roles))

    def _require_roles(self, after: Valuer, edited: Collection[str]) -> None:
        """Every role is compared, since an edit also changes the roles that include it."""
        for role in sorted(roles_in(self._place) | roles_in(after.place)):
            was, will_be = self._before.permissions((role,)), after.permissions((role,))
            if role in edited or not set(was) <= set(will_be):
                self._require_all((role,), f"the role {role}")
            gained = ((Right(name), FOREVER) for name in will_be if name not in was)
            self._require_own(gained, f"give it to the role {role}")

    def _require_lines(
        self, after: Valuer, subject: str, given: list[Rule], taken: set[Rule]
    ) -> None:
        """What replaces a line may give as much as that did, so that any peer can be demoted."""
        had = self._before.rights(taken.intersection(self._place.rules_of([subject])))
        for line in given:
            deed = "give it"
            if isinstance(line, Membership):
                deed = f"give the role {line.role}"
            elif isinstance(line, GroupMembership):
                deed = f"put anyone in {GROUP_PREFIX}{line.group}"
            self._require_own(after.rights([line]).beyond(had), deed)

    def _require_groups_people(self, group: str, taken: list[Rule]) -> None:
        """Or an admin could take from an owner, by a group, what they could not give back."""
        in_force = set(self._place.rules_of([group])).intersection(taken)
        grants = self._before.rights(line for line in in_force if isinstance(line, Grant))
        if any(self._own.until(right) is None for right in grants.ends):
            name = group.removeprefix(GROUP_PREFIX)
            for user in sorted(self._place.people):
                if name in Member(self._place, user, (), self._now).groups:
                    self.require_peer(user)

    def _require_idle_grants(self, after: Valuer) -> None:
        """A role also puts into effect the grants that its holder had lying idle."""
        place, judged = after.place, set()
        for subject in sorted(place.subjects()):
            old, new = (_member_until(state, subject) for state in (self._before, after))
            for line in place.rules_of([subject]) if new > old else ():
                end = min(new, getattr(line, "until", None) or FOREVER)
                alike = line.cells()[2:], end
                if isinstance(line, Membership) or end <= old or alike in judged:
                    continue
                judged.add(alike)
                grants = (item for item in after.rights([line], end).ends.items() if item[0].kind)
                self._require_own(
                    grants, f"make {subject} a member", " while it is granted to them"
                )

    def _require_nothing_for_oneself(self, after: Valuer) -> None:
        """Or someone could outlast their place in a group that only their sign-in vouches for."""
        user = self._caller.user
        old, new = (state.rights(state.place.rules_of([user])) for state in (self._before, after))
        if any(new.beyond(old)) or _member_until(after, user) > _member_until(self._before, user):
            raise Refused(admin_refusals.to_oneself(self._held.roles))

    @cached_property
    def _own(self) -> Rights:
        """Role ∩ scopes, and grants ∩ the credential's allowlist."""
        caller, place = self._caller, self._place
        lines: list[Rule] = [*place.rules_of([caller.user])]
        lines += (GroupMembership(caller.user, name, place.name) for name in self._asserted)
        held = self._before.rights(lines, self._before.member_until(lines))
        allowlist = caller.credential.addresses if caller.credential else None
        own = Rights(self._catalog, self._now)
        for right, end in held.ends.items():
            if right.kind == ADDRESS and allowlist is not None:
                for pattern in overlap({right.name}, allowlist):
                    own.add(right._replace(name=pattern), end)
            elif right.kind or not self._lack(right.name):
                own.add(right, end)
        return own

    def _require_own(
        self, given: Iterable[tuple[Right, datetime]], deed: str, why: str = ""
    ) -> None:
        for right, end in given:
            if (until := self._own.until(right)) is not None and until >= end:
                continue
            if until is not None:
                lack = admin_refusals.held_for_a_time(self._catalog, self._held.roles, right, until)
                deed += " for longer"
            elif right.kind:
                lack = admin_refusals.object_not_held(self._caller, self._held.roles, right)
            else:  # with no lack, the caller's role has ended this very moment
                lack = self._lack(right.name) or refusals.not_a_member(self._catalog)
            raise Refused(admin_refusals.beyond_own_access(lack, deed + why))

    def _require_all(self, roles: tuple[str, ...], holder: str) -> None:
        """That the permissions of these roles are among the caller's at present."""
        if roles in self._within_own:
            return
        for permission in self._before.permissions(roles):
            if lack := self._lack(permission):
                which = "who" if holder in self._place.people else "which"
                deed = f"change {holder}, {which} has it"
                raise Refused(admin_refusals.beyond_own_access(lack, deed))
        self._within_own.add(roles)

    def _lack(self, permission: str) -> Refusal | None:
        """Why the caller does not have a permission at present, if they do not."""
        caller, held = self._caller, self._held
        if permission != ANY:
            return entry_refusal(self._catalog, caller, held, Entry("", (permission,)))
        if held.way_to(ANY) and caller.scopes is None:
            return None
        return admin_refusals.not_every_permission(caller, held.roles, bool(held.way_to(ANY)))


def roles_in(place: Workspace) -> set[str]:
    """Those that some line in force defines, for the workspace or for "*"."""
    grants, links = place.definitions.in_force()
    return {role for role, _ in (*grants, *links)}


def owner_roles(place: Workspace, owner_role: str) -> set[str]:
    """The owner's role, and those that include it."""
    role_set = place.definitions.role_set
    return {role for role in roles_in(place) if owner_role in role_set((role,)).reached()}


def permanent_owners(place: Workspace, owner_role: str) -> tuple[set[str], set[str]]:
    """The people and the groups that are owners for good."""
    roles = owner_roles(place, owner_role)
    groups = {name for name, held in place.groups.roles.items() if roles.intersection(held)}

    def makes_an_owner(line: Rule) -> bool:
        if isinstance(line, Membership):
            return line.until is None and line.role in roles
        return isinstance(line, GroupMembership) and line.until is None and line.group in groups

    people = {line.user for line in place.rules_of(place.people) if makes_an_owner(line)}
    return people, {GROUP_PREFIX + name for name in groups}


def _member_until(state: Valuer, subject: str) -> datetime:
    return state.member_until(state.place.holder(subject).holdings(subject, state.place.name))


def _by_subject(rules: Iterable[Rule]) -> defaultdict[str, list[Rule]]:
    lines: defaultdict[str, list[Rule]] = defaultdict(list)
    for rule in sorted(rules, key=lambda rule: rule.cells()):
        if not isinstance(rule, Definition):
            lines[rule.user].append(rule)
    return lines
