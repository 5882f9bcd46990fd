"""What a workspace's own admin may see and change. The rules are listed in admin.proto."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import UTC, datetime

from rolegate.decision import admin_refusals, refusals
from rolegate.decision.decide import credential_refusal, entry_refusal
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER, Right, Rights, permissions_of
from rolegate.decision.workspace import Workspace
from rolegate.model.addresses import overlap
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, Task
from rolegate.model.decision import Refusal, Refused
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.objects import ADDRESS
from rolegate.model.rules import Definition, GroupMembership, Membership, Rule


class Delegate:
    """A caller who may do `task` in a workspace. Making one raises Refused, as each method can.

    The policy must be right for the caller, and for everyone who is asked about.
    """

    def __init__(self, policy: Policy, caller: Caller, workspace: str, task: Task) -> None:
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
        if task not in catalog.admin.permissions:
            raise Refused(admin_refusals.task_closed(catalog, task))
        if refusal := self._lack(catalog.admin.permissions[task]):
            raise Refused(refusal)

    def require_peer(self, subject: str) -> None:
        """That a user's or a group's permissions lie within the caller's own."""
        self._require_all(self._rights_of(self._place, subject).permissions(), subject)

    def require_change(
        self, after: Workspace, added: Collection[Rule], removed: Collection[Rule]
    ) -> None:
        """`after` is the workspace with the change made."""
        before, own = self._place, self._own_rights()
        edited = {rule.role for rule in (*added, *removed) if isinstance(rule, Definition)}
        # Every role is compared, since an edit also changes the roles that include it.
        for role in sorted(roles_in(before) | roles_in(after)) if edited else ():
            was, will_be = (permissions_of(self._catalog, at, role) for at in (before, after))
            if role in edited or not set(was) <= set(will_be):
                self._require_all(was, f"the role {role}")
            self._require_own(own, ((Right(p), FOREVER) for p in will_be if p not in was))

        given, taken = _by_subject(added), _by_subject(removed)
        for subject in sorted(given.keys() | taken.keys()):
            self.require_peer(subject)
            # What replaces a line may give as much as that did, so that anyone can demote.
            replaced = (line for line in before.rules_of([subject]) if line in taken[subject])
            new, old = self._rights(after, given[subject]), self._rights(before, replaced)
            self._require_own(own, new.beyond(old))

        # A role also puts into effect the grants that its new holder had lying idle.
        for subject in sorted(after.subjects()):
            new, old = (self._rights_of(at, subject).in_effect() for at in (after, before))
            self._require_own(own, new.beyond(old), subject)

        # Or someone could outlast their place in a group that only their sign-in vouches for.
        if self._asserted:
            new, old = (self._rights_of(at, self._caller.user) for at in (after, before))
            if any(new.beyond(old)) or any(new.in_effect().beyond(old.in_effect())):
                raise Refused(admin_refusals.to_oneself(self._held.roles))

    def require_owner(self, after: Workspace) -> None:
        """A group with nobody stored in it may be empty, so it cannot replace a person."""
        role = self._catalog.admin.owner_role
        (people, groups), (people_left, groups_left) = (
            _owners(at, role) for at in (self._place, after)
        )
        if not people_left and (people or (groups and not groups_left)):
            raise Refused(admin_refusals.last_owner(self._catalog, self._held.roles))

    def _own_rights(self) -> Rights:
        """Role ∩ scopes, and grants ∩ the credential's allowlist."""
        caller, place = self._caller, self._place
        lines = [GroupMembership(caller.user, name, place.name) for name in self._asserted]
        held = self._rights(place, [*place.rules_of([caller.user]), *lines]).in_effect()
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
        self, own: Rights, given: Iterable[tuple[Right, datetime]], idle_with: str = ""
    ) -> None:
        for right, end in given:
            until = own.until(right)
            if until is not None and until >= end:
                continue
            roles = self._held.roles
            if until is not None:
                lack = admin_refusals.held_for_a_time(self._catalog, roles, right, until)
            elif right.kind:
                lack = admin_refusals.object_not_held(self._caller, roles, right)
            else:
                lack = self._lack(right.name) or refusals.not_a_member(
                    self._catalog
                )  # it just ended
            outcome = "give it for longer" if until else "give it"
            if idle_with and right.kind:
                outcome = f"make a change by which {idle_with} would get it"
            raise Refused(admin_refusals.beyond_own_access(lack, outcome))

    def _require_all(self, permissions: Iterable[str], holder: str) -> None:
        for permission in permissions:
            if lack := self._lack(permission):
                which = "which" if holder.startswith(("the role ", GROUP_PREFIX)) else "who"
                raise Refused(
                    admin_refusals.beyond_own_access(lack, f"change {holder}, {which} has it")
                )

    def _lack(self, permission: str) -> Refusal | None:
        """Why the caller does not have a permission at present, if they do not."""
        caller, held = self._caller, self._held
        if permission != ANY:
            return entry_refusal(self._catalog, caller, held, Entry("", (permission,)))
        if held.way_to(ANY) and caller.scopes is None:
            return None
        return admin_refusals.not_every_permission(caller, held.roles, bool(held.way_to(ANY)))

    def _rights(self, place: Workspace, lines: Iterable[Rule]) -> Rights:
        return Rights(self._catalog, self._now).add_lines(place, lines)

    def _rights_of(self, place: Workspace, subject: str) -> Rights:
        return self._rights(place, place.rules_of([subject]))


def roles_in(place: Workspace) -> set[str]:
    """Those that some line in force defines, for the workspace or for "*"."""
    grants, links = place.definitions.in_force()
    return {role for role, _ in (*grants, *links)}


def owner_roles(place: Workspace, owner_role: str) -> set[str]:
    """The owner's role, and those that include it."""
    role_set = place.definitions.role_set
    return {role for role in roles_in(place) if owner_role in role_set((role,)).reached()}


def _owners(place: Workspace, owner_role: str) -> tuple[set[str], set[str]]:
    """The people and the groups that are owners for good."""
    roles = owner_roles(place, owner_role)
    groups = {name for name, held in place.groups.roles.items() if roles.intersection(held)}

    def makes_an_owner(line: Rule) -> bool:
        if isinstance(line, Membership):
            return line.until is None and line.role in roles
        return isinstance(line, GroupMembership) and line.until is None and line.group in groups

    people = {line.user for line in place.rules_of(place.people) if makes_an_owner(line)}
    return people, {GROUP_PREFIX + name for name in groups}


def _by_subject(rules: Iterable[Rule]) -> defaultdict[str, list[Rule]]:
    lines: defaultdict[str, list[Rule]] = defaultdict(list)
    for rule in sorted(rules, key=lambda rule: rule.cells()):
        if not isinstance(rule, Definition):
            lines[rule.user].append(rule)
    return lines
