"""The one path that every change to the rules takes."""

from collections.abc import Collection, Sequence

from rolegate.changes.base import Edit, Outcome, Part, StoredRules, Submission, Transaction
from rolegate.common import plain_words
from rolegate.decision.authorize import (
    AdminRights,
    authorize,
    authorize_edit,
    require_owner,
    roles_deprived,
)
from rolegate.decision.member import Member, is_member
from rolegate.decision.partial import PartialPolicy
from rolegate.decision.rights import FOREVER, WorkspaceRights
from rolegate.decision.validation import Validator
from rolegate.decision.workspace import Workspace
from rolegate.formats.catalog_file import CATALOG
from rolegate.model import limits, rules
from rolegate.model.callers import Caller
from rolegate.model.errors import Conflict, FailedPrecondition, Malformed
from rolegate.model.names import ANY, GROUP_PREFIX, ROLE_PREFIX, is_group
from rolegate.model.naming_errors import concerning
from rolegate.model.rules import (
    AnyGrant,
    Definition,
    Grant,
    GroupMembership,
    Holding,
    Membership,
    Rule,
)
from rolegate.model.selection import ROLE_LINES, Selection, user_of
from rolegate.model.spelling import with_hint
from rolegate.model.wording import some_of


def make_change(transaction: Transaction, submission: Submission) -> Outcome:
    """Authorizes, validates and commits a change. Raises Error, with nothing written."""
    change, caller = submission.change, submission.on_behalf_of
    workspace = change.workspace

    # 1. A retry gets the first outcome, whatever has happened since.
    if submission.retry and (outcome := transaction.earlier_outcome(submission.retry)):
        return outcome

    # 2. Authorize the task first, so that no other error tells an outsider anything.
    policy = None
    if caller:
        caller = caller if submission.dry_run else transaction.current(caller)
        policy = transaction.policy_for(Selection.for_caller(caller, workspace))
        authorize(policy, caller, workspace, change.task)

    # 3. Work out which rules come and go.
    if submission.if_revision is not None:
        _require_unchanged(transaction, workspace, submission.if_revision)
    edit = change.edit(transaction)
    if caller and (size := edit.limited_size) > limits.DELEGATED_EDIT:
        raise FailedPrecondition(
            f"this would add and remove {size:,} rules, and a workspace's admins can change at "
            f"most {limits.DELEGATED_EDIT:,} at once; do it in parts, or ask the operator"
        )

    # 4. Refuse an edit that makes a rule invalid. A removal in one workspace cannot.
    if not all(map(_is_always_valid, edit.added)) or (edit.removed and workspace == ANY):
        roles = policy or transaction.policy_for(Selection({workspace: {ROLE_LINES}}))
        _require_valid(transaction, roles, workspace, edit)

    # 5. Authorize the edit, by comparing the access of everyone concerned before and after it.
    if caller and policy:
        takes_a_role = not all(isinstance(rule, AnyGrant) for rule in edit.removed)
        has_owners = bool(policy.catalog.admin.owner_role)
        keeps_owner = has_owners and takes_a_role and not edit.resets_workspace
        subjects = _concerned(transaction, policy, caller, workspace, edit, keeps_owner)
        selection = Selection({workspace: subjects})
        policy = transaction.extended(policy, selection)
        admin = AdminRights(policy, caller, workspace, subjects)
        after = policy.edited(edit.added, edit.removed)
        edited = after.workspace_for(workspace, *subjects)
        parts = [(subject, part.added, part.removed) for subject, part in edit.parts]
        authorize_edit(admin, edited, edit.added, edit.removed, parts)
        # A member through the directory has keys to lose, but no rules.
        for user in sorted(edit.revoked_users):
            admin.require_peer(user)
        if keeps_owner:
            with concerning(_first_owner(admin, edit.parts), edit.named):
                require_owner(admin, edited)
        if edit.parts:
            _require_one_step_down(admin, AdminRights(after, caller, workspace), edit)
        if submission.known_people_only:
            _require_known(transaction, admin.current, edited, edit)

    # 6. Write the rules and their history.
    if submission.dry_run:
        return Outcome(transaction.revision(), bool(edit.added or edit.removed), edit)
    return transaction.commit(workspace, edit, caller, submission.retry)


def _require_unchanged(transaction: Transaction, workspace: str, revision: str) -> None:
    if not (revision.isascii() and revision.isdigit() and len(revision) <= 18):
        raise Malformed("if_revision is not a revision that this service gave out")
    if transaction.has_changed(workspace, int(revision)):
        raise Conflict(f"the rules have changed since revision {revision}; read them again")


def _first_owner(admin: AdminRights, parts: Sequence[Part]) -> str:
    """Returns the first of the parts' subjects who is an owner and loses a role or a group."""
    if not parts:
        return ""
    current = admin.current
    owners = set().union(*current.workspace.permanent_holders(current.catalog.admin.owner_role))
    losers = (who for who, edit in parts if any(isinstance(r, Holding) for r in edit.removed))
    return next(filter(owners.__contains__, losers), "")


def _require_one_step_down(before: AdminRights, after: AdminRights, edit: Edit) -> None:
    """An admin who gives up a permission must be able to do that last, in one of the parts.

    Otherwise two parts could each rely on access that the other takes from them.
    """
    user, current = before.caller.user, before.current
    groups = Member(current.workspace, user, before.asserted_groups, current.now).groups
    own = {user, *(GROUP_PREFIX + name for name in groups)}
    taking = [
        subject
        for subject, part in edit.parts
        if user in part.revoked_users or not own.isdisjoint(map(user_of, part.removed))
    ]
    joined = {GROUP_PREFIX + r.group for r in edit.added if isinstance(r, GroupMembership)}
    if len(taking) < 2 and joined.isdisjoint(taking):
        return
    if user in edit.revoked_users or any(not r.kind for r, _ in before.own.beyond(after.own)):
        whom = some_of([*dict.fromkeys(map(plain_words.subject, taking))], 5)
        raise FailedPrecondition(
            f"the changes to {whom} would take a permission from you, and the others may need it; "
            "make the change that lowers your own access last, by itself"
        )


def _require_known(
    stored: StoredRules, before: WorkspaceRights, after: Workspace, edit: Edit
) -> None:
    """Raises FailedPrecondition if an edit brings in someone who would need an invitation.

    A place in a group counts even if the group has no role, since it can be given one later.
    """
    named = {line.user for line in edit.added if isinstance(line, Holding)}
    newcomers = {
        user
        for user in after.people
        if not before.roles(user) and (user in named or is_member(after, user, before.now))
    }
    if strangers := newcomers - stored.in_directory(newcomers, after.name):
        user = min(strangers)
        how = "" if user in named else ", or remove them, since this would make them one"
        message = f"{user} is not a member, nor in the directory; invite them first{how}"
        raise FailedPrecondition(message, "INVITATION_NEEDED")


def _is_always_valid(rule: Rule) -> bool:
    """A user's address needs no catalog, so it can be granted even while that is invalid."""
    return rules.model_of(rule) == "addresses" and not rules.names_a_group(rule)


def _require_valid(stored: StoredRules, before: PartialPolicy, workspace: str, edit: Edit) -> None:
    """Raises Malformed for a new problem. Rows that were invalid already do not block an edit."""
    after = before.edited(edit.added, edit.removed)
    if workspace == ANY:
        old, new = (Validator(policy.catalog, policy.shared) for policy in (before, after))
        # Workspaces are affected only if a shared role comes or goes, or includes other roles. One
        # that loses a line may stop existing in a workspace where someone holds it.
        if not new.has_roles_of(old):
            before = stored.roles_everywhere(with_members=bool(edit.removed))
            after = before.edited(edit.added, edit.removed)
    known = {problem.rule for problem in before.all_problems()}
    for problem in after.all_problems():
        if problem.rule in edit.added or problem.rule not in known:
            fix = problem.fix  # the other fixes are about lines in a file
            hint = fix if fix.startswith("did you") or CATALOG in fix else ""
            message = with_hint(f"{rules.line_of(problem.rule)}: {problem.message}", hint)
            with concerning(user_of(problem.rule), edit.named):
                raise Malformed(message, plain=problem.plain or problem.message)


def _concerned(
    stored: StoredRules,
    policy: PartialPolicy,
    caller: Caller,
    workspace: str,
    edit: Edit,
    keeps_owner: bool,
) -> set[str]:
    """Returns the users and groups whose rules are needed to authorize an edit."""
    added, removed = edit.added, edit.removed
    subjects = {rule.user for rule in added | removed if not isinstance(rule, Definition)}
    subjects |= {GROUP_PREFIX + rule.group for rule in added if isinstance(rule, GroupMembership)}
    subjects |= edit.revoked_users

    # The people in a group that loses objects, or that makes them members for longer than it did.
    admin = AdminRights(policy, caller, workspace)
    targets = {
        line.user
        for line in removed
        if isinstance(line, Grant | Membership) and is_group(line.user)
        if isinstance(line, Grant) or admin.current.objects(line.role)
    }
    before = after = policy.workspace_for(workspace)
    validator = Validator(policy.catalog, policy.shared)
    old_roles = validator.roles_beside(before.definitions)
    for line in added:
        if isinstance(line, Membership) and is_group(line.user):
            had = (r for r in stored.holdings_of(line.user, workspace) if isinstance(r, Membership))
            end = line.until or FOREVER
            if not any(r.role in old_roles and (r.until or FOREVER) >= end for r in had):
                targets.add(line.user)

    # Those whose rows name a role that comes into being, or that loses objects for good.
    if any(isinstance(rule, Definition) for rule in added | removed):
        after = policy.edited(added, removed).workspace_for(workspace)
        new_roles = validator.roles_beside(after.definitions) - old_roles
        deprived = roles_deprived(admin, WorkspaceRights(policy.catalog, after, admin.current.now))
        targets |= {ROLE_PREFIX + role for role in new_roles | deprived}

    # The owners, if one may go. Finding them scans the workspace, and most edits need not.
    if keeps_owner:
        owner = policy.catalog.admin.owner_role
        roles = before.roles_including(owner) | after.roles_including(owner)
        if not roles.isdisjoint(_roles_taken(stored, workspace, edit)):
            targets |= {ROLE_PREFIX + role for role in roles}
            heirs = (r.user for r in added if isinstance(r, Membership) and r.role in roles)
            targets.update(filter(is_group, heirs))

    holders = _holders(stored, workspace, targets)
    return subjects | holders | _holders(stored, workspace, [*filter(is_group, holders)])


def _roles_taken(stored: StoredRules, workspace: str, edit: Edit) -> set[str]:
    """Returns the roles that the removed lines define or give, directly or through a group."""
    lines = set(edit.removed)
    for group in {line.group for line in edit.removed if isinstance(line, GroupMembership)}:
        lines |= stored.holdings_of(GROUP_PREFIX + group, workspace)
    return {line.role for line in lines if isinstance(line, Definition | Membership)}


def _holders(stored: StoredRules, workspace: str, targets: Collection[str]) -> set[str]:
    links = stored.links_to(targets, workspace) if targets else ()
    holders = {link.user for link in links if not isinstance(link, Definition)}
    groups = [*filter(is_group, targets)]
    return holders | stored.directory_members(groups, workspace) if groups else holders
