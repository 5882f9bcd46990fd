"""The catalog: which permissions exist, and what each tool, prompt and resource requires."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Literal, NamedTuple, get_args

from rolegate.common.selectors import Step, Tree
from rolegate.model import key_age
from rolegate.model.addresses import WRITE, Access
from rolegate.model.approval_rule import ApprovalRule
from rolegate.model.depth import DEPTHS, Depth
from rolegate.model.errors import Malformed
from rolegate.model.names import quoted
from rolegate.model.objects import ADDRESS, ADDRESS_TYPE, ObjectType
from rolegate.model.rates import Rate
from rolegate.model.rules import AnyGrant, Rule, names_a_group
from rolegate.model.templates import Templates

# What a check can ask about. Code that is no tool, such as a REST route, asks about a permission.
Kind = Literal["tool", "prompt", "resource", "permission"]
KINDS: tuple[Kind, ...] = ("tool", "prompt", "resource")  # those that the catalog has entries for

# What a workspace's own admins may be allowed to do.
Task = Literal["view", "members", "roles", "credentials", "audit", "delete"]
TASKS: tuple[Task, ...] = get_args(Task)
TASK_WORDS: dict[str, str] = {  # what each lets an admin do with a workspace
    "view": "see its members and roles",
    "members": "change its members",
    "roles": "change its roles",
    "credentials": "manage its keys and apps",
    "audit": "see its history and decisions",
    "delete": "delete it",
}


class Binding(NamedTuple):
    """Ties arguments to a kind of object: each value that the selector finds must be granted."""

    selector: str
    steps: tuple[Step, ...]
    kind: str
    access: Access
    depth: Depth = "unknown"  # only a path can have another depth

    @property
    def stated_depth(self) -> str:
        """The depth as the catalog writes it after the access, such as ":deep"."""
        return "" if self.depth == "unknown" else f":{self.depth}"


@dataclass(frozen=True)
class Entry:
    """A tool, prompt or resource. One that requires nothing is public."""

    name: str
    requires: tuple[str, ...]
    addresses: tuple[tuple[str, Access], ...] = ()
    objects: tuple[Binding, ...] = ()
    confirm: bool = False
    disabled: str = ""  # the reason, if it is
    rates: tuple[Rate, ...] = ()  # its `limit`; a call must be within them all
    approval: ApprovalRule | None = None

    @property
    def is_open_to_all(self) -> bool:
        """True if someone who is not a member may use the entry, and so may see it."""
        return not (self.requires or self.disabled)

    @cached_property
    def is_metered(self) -> bool:
        """True if an allowed call may use up a count or an approval."""
        return bool(self.rates or self.approval)

    @cached_property
    def looks_at_call(self) -> bool:
        """True if a check needs the call itself, because of its arguments or a confirmation."""
        return bool(self.bindings or self.confirm or self.approval)

    @cached_property
    def bindings(self) -> tuple[Binding, ...]:
        """Every binding, including one for each argument in `addresses`."""
        named = (Binding(name, (Step(name),), ADDRESS, access) for name, access in self.addresses)
        return *named, *self.objects

    @cached_property
    def selectors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(binding.selector for binding in self.objects))

    @property
    def approval_selectors(self) -> tuple[str, ...]:
        return tuple(one.selector for one in self.approval.over) if self.approval else ()

    @cached_property
    def tree(self) -> Tree:
        """The arguments that the entry binds, as a tree of keys."""
        return Tree(binding.steps for binding in self.bindings)

    def depth_of(self, kind: str) -> Depth:
        """Returns the depth for a path that is in no argument, as when the handler looked it up."""
        depths = (binding.depth for binding in self.objects if binding.kind == kind)
        return max(depths, key=DEPTHS.index, default="unknown")

    def narrowed_by(self, other: "Entry") -> "Entry":
        """Returns an entry that requires everything that either of the two requires."""
        return Entry(
            self.name,
            tuple(dict.fromkeys(self.requires + other.requires)),
            _most_access(self.addresses + other.addresses),
            tuple(dict.fromkeys(self.objects + other.objects)),
            self.confirm or other.confirm,
            other.disabled or self.disabled,
            tuple(dict.fromkeys(self.rates + other.rates)),
            self.approval.narrowed_by(other.approval) if self.approval else other.approval,
        )


@dataclass(frozen=True)
class Admin:
    """The catalog's [admin] table. No workspace admin can do a task that it does not list."""

    owner_role: str = ""
    permissions: Mapping[Task, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Catalog:
    permissions: Mapping[str, str]  # name → label
    tools: Mapping[str, Entry]
    prompts: Mapping[str, Entry] = field(default_factory=dict)
    resources: Mapping[str, Entry] = field(default_factory=dict)
    read_only: frozenset[str] = frozenset()
    workspace_noun: str = "mailbox"
    withheld: tuple[str, ...] = ()  # URIs and templates that are refused to everyone
    groups: bool = False  # whether "group:NAME" is a group, and not a user id
    objects: Mapping[str, ObjectType] = field(default_factory=dict)  # by kind
    admin: Admin = field(default_factory=Admin)
    renamed: Mapping[str, str] = field(default_factory=dict)  # old name → present permission
    max_key_age: timedelta | None = None  # a new key's default and longest life

    @cached_property
    def former_names(self) -> Mapping[str, tuple[str, ...]]:
        """The old names of each permission that has been renamed."""
        names: dict[str, tuple[str, ...]] = {}
        for old, new in self.renamed.items():
            names[new] = (*names.get(new, ()), old)
        return names

    def type_of(self, kind: str) -> ObjectType:
        """Returns the type of a kind of object. Raises Malformed if the kind is unknown."""
        if (found := ADDRESS_TYPE if kind == ADDRESS else self.objects.get(kind)) is None:
            raise Malformed(
                f"the catalog has no kind of object named {quoted(kind)}",
                plain=f"there is no kind of object named {quoted(kind)}",
            )
        return found

    def reads_rules_as(self, other: "Catalog") -> bool:
        """Returns whether every rule about users and groups means the same under both catalogs.

        Protections may differ: they change what a grant opens, and not how it is read.
        """
        return self.groups == other.groups and self._type_names == other._type_names

    @cached_property
    def _type_names(self) -> Mapping[str, str]:
        return {kind: type_.name for kind, type_ in self.objects.items()}

    def reads_alike(self, other: "Catalog", rule: Rule) -> bool:
        kind = rule.kind if isinstance(rule, AnyGrant) else ""
        same_type = self._type_names.get(kind) == other._type_names.get(kind)
        return same_type and (self.groups == other.groups or not names_a_group(rule))

    def section(self, kind: Kind) -> Mapping[str, Entry]:
        if kind == "tool":
            return self.tools
        if kind == "permission":
            return self._permission_entries
        return self.prompts if kind == "prompt" else self.resources

    def find(
        self, kind: Kind, name: str, arguments: Mapping[str, object]
    ) -> tuple[Entry | None, Mapping[str, object]]:
        """Returns the entry for a call, and its arguments. A resource's come from its URI."""
        if kind == "resource":
            return self.resource(name) or (None, {})
        return (self.tools if kind == "tool" else self.section(kind)).get(name), arguments

    def resource(self, uri: str) -> tuple[Entry, dict[str, object]] | None:
        """Returns the entry for a URI, and the values of its template's variables."""
        if uri in self.resources:
            return self.resources[uri], {}
        found = self._templates.match(uri)
        return found and (self.resources[found[0]], found[1])

    @cached_property
    def _templates(self) -> Templates:
        return Templates(self.resources, self.withheld)

    @cached_property
    def _permission_entries(self) -> Mapping[str, Entry]:
        names = {**self.renamed, **{name: name for name in self.permissions}}
        return {name: Entry(present, (present,)) for name, present in names.items()}

    def narrowed_by(self, other: "Catalog") -> "Catalog":
        """Returns a catalog that allows only what both catalogs allow."""
        # Dropping a resource's entry could hand its URI to a laxer template, so drop them all.
        same_resources = self.resources.keys() == other.resources.keys()
        return Catalog(
            permissions={**self.permissions, **other.permissions},
            tools=_stricter(self.tools, other.tools),
            prompts=_stricter(self.prompts, other.prompts),
            resources=_stricter(self.resources, other.resources) if same_resources else {},
            read_only=self.read_only & other.read_only,
            workspace_noun=other.workspace_noun,
            withheld=self.withheld + other.withheld,
            groups=self.groups and other.groups,
            objects=with_protections_of(self.objects, other.objects),
            admin=self.admin if self.admin == other.admin else Admin(),
            renamed=dict(self.renamed.items() & other.renamed.items()),
            max_key_age=key_age.shortest(self.max_key_age, other.max_key_age),
        )


def with_protections_of(
    earlier: Mapping[str, ObjectType], later: Mapping[str, ObjectType]
) -> dict[str, ObjectType]:
    """Returns the kinds of both. One that has kept its type has the protections of both."""
    kinds = {**earlier, **later}
    for kind, was in earlier.items():
        if was.protections and kinds[kind].name == was.name:
            kinds[kind] = kinds[kind].protecting(was.protections.patterns)
    return kinds


def by_new_names(permissions: Iterable[str], renamed: Mapping[str, str]) -> frozenset[str]:
    return frozenset(renamed.get(name, name) for name in permissions)


def _stricter(ours: Mapping[str, Entry], theirs: Mapping[str, Entry]) -> dict[str, Entry]:
    return {name: entry.narrowed_by(theirs[name]) for name, entry in ours.items() if name in theirs}


def _most_access(bindings: Iterable[tuple[str, Access]]) -> tuple[tuple[str, Access], ...]:
    merged: dict[str, Access] = {}
    for argument, access in bindings:
        merged[argument] = WRITE if merged.get(argument) == WRITE else access
    return tuple(merged.items())


class EntryName(NamedTuple):
    """Names one tool, prompt or resource of the catalog."""

    kind: Kind
    name: str

    def __str__(self) -> str:
        return self.name if self.kind == "tool" else f"{self.kind} {self.name}"
