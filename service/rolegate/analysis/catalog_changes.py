"""How two catalogs differ, as history events. Comments are left out, since customers read these."""

from collections.abc import Iterator

from rolegate.analysis.subjects import entries_of, protections_of
from rolegate.common import durations
from rolegate.formats.catalog_file import catalog_if_valid
from rolegate.model import events
from rolegate.model.events import CatalogEvent


def catalog_changes(before: str, after: str) -> tuple[set[CatalogEvent], set[CatalogEvent]]:
    """Returns what is added and what is removed when the text `after` replaces `before`."""
    old, new = set(_describe(before)), set(_describe(after))
    return {events.NewCatalog(), *(new - old)}, old - new


def _describe(text: str) -> Iterator[CatalogEvent]:
    if (catalog := catalog_if_valid(text)) is None:  # an invalid one puts nothing in force
        return
    yield events.WorkspaceNoun(catalog.workspace_noun)
    if catalog.groups:
        yield events.GroupsEnabled()
    for name, label in catalog.permissions.items():
        yield events.Permission(name, label, name in catalog.read_only)
    for old, new in catalog.renamed.items():
        yield events.RenamedPermission(old, new)
    for kind, object_type in catalog.objects.items():
        yield events.ObjectKind(kind, object_type.name)
    yield from (events.ProtectedPattern(*protected) for protected in protections_of(catalog))
    if catalog.admin.owner_role:
        yield events.OwnerRole(catalog.admin.owner_role)
    for task, permission in catalog.admin.permissions.items():
        yield events.AdminTask(task, permission)
    if catalog.max_key_age:
        yield events.MaxKeyAge(durations.written(catalog.max_key_age))
    for (section, name), entry in entries_of(catalog):
        yield events.CatalogEntry(
            section,
            name,
            requires=tuple(sorted(entry.requires)),
            addresses=tuple(sorted(entry.addresses)),
            objects=tuple(sorted((b.selector, b.kind, b.access, b.depth) for b in entry.objects)),
            confirm=entry.confirm,
        )
        yield from (events.Limit(section, name, str(rate)) for rate in entry.rates)
        if rule := entry.approval:
            over = sorted((one.selector, one.most) for one in rule.over)
            yield events.ApprovalNeeded(section, name, tuple(sorted(rule.by)), tuple(over))
        if entry.disabled:
            yield events.Disabled(section, name, entry.disabled)
