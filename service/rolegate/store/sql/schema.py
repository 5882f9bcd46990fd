"""The tables as the newest migration leaves them."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import sqlalchemy as sa

from rolegate.common.text import folded
from rolegate.model.rules import Model

_T = TypeVar("_T")

_MOST_VALUES = 5000  # in one statement

metadata = sa.MetaData()


class Moment(sa.TypeDecorator[datetime]):
    """A time in UTC. SQLite stores no time zone, so this adds it when reading."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value if value is None or value.tzinfo else value.replace(tzinfo=UTC)


def now() -> datetime:
    return datetime.now(UTC)


def live(table: sa.Table) -> sa.ColumnElement[bool]:
    """Matches the rows that have not expired."""
    return table.c.expire_time.is_(None) | (table.c.expire_time > now())


def chunks(values: Sequence[_T]) -> Iterator[Sequence[_T]]:
    return (values[start : start + _MOST_VALUES] for start in range(0, len(values), _MOST_VALUES))


def in_bulk(insert: sa.Insert) -> sa.Insert:
    """RETURNING makes SQLAlchemy send many rows in a statement, and not a statement for each."""
    return insert.returning(insert.table.c[0])


def keep_newest(
    connection: sa.Connection, time: sa.Column[datetime], most: int, among: sa.ColumnElement[bool]
) -> None:
    """Deletes the rows that match `among`, except for the `most` with the latest `time`."""
    (key,) = time.table.primary_key
    older = sa.select(key).where(among).order_by(time.desc()).offset(most)
    connection.execute(time.table.delete().where(key.in_(older)))


# JSON that can be NULL. In an allowlist, NULL sets no limit and [] allows nothing.
Words = sa.JSON(none_as_null=True)
Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _required(name: str, kind: Any = sa.Text, **settings: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **settings)


def _texts(*names: str) -> list[sa.Column[Any]]:
    return [_required(name) for name in names]


def _key(name: str, kind: Any = sa.Text, **settings: Any) -> sa.Column[Any]:
    return _required(name, kind, primary_key=True, **settings)


def _table(name: str, *columns: sa.Column[Any]) -> sa.Table:
    return sa.Table(name, metadata, *columns)


def _folded_profile(context: Any) -> str:
    row = context.get_current_parameters()
    return folded("\n".join((row["user_id"], row["display_name"], row["email"])))


def _rule_table(name: str) -> sa.Table:
    cells = (sa.Column(c, sa.String(255)) for c in ("ptype", "v0", "v1", "v2", "v3", "v4", "v5"))
    return _table(name, _key("id", sa.Integer), *cells)


RULES: dict[Model, sa.Table] = {
    "roles": _rule_table("casbin_rule"),
    "addresses": _rule_table("casbin_address_rule"),
    "objects": _rule_table("casbin_object_rule"),
}
# Spelled as in the index that serves them. The user is "" in the lines that define roles.
RULE_WORKSPACE = sa.literal_column(
    "coalesce(CASE WHEN ptype IN ('g', 'g2') THEN v2 ELSE v1 END, '')", sa.Text
)
RULE_USER = sa.literal_column(
    "CASE WHEN substr(v0, 1, 5) = 'role:' THEN '' ELSE coalesce(v0, '') END", sa.Text
)

catalogs = _table("rolegate_catalog", _key("id", sa.Integer), _required("text"))

# Triggers add a row for each user whose rules a statement touches, in commit order. A row with no
# user means the whole workspace, or every rule if the workspace is "*". A change to the catalog is
# logged like one to a role of "*". The random stamp tells a revision from one with the same number
# in a restored database.
revisions = _table(
    "rolegate_revision",
    _key("revision", Serial),
    *_texts("stamp", "workspace"),
    sa.Column("user_id", sa.Text),
)

# Triggers add what a row of casbin_rule was before each change that could end the membership of
# someone with a key or an app. `user_id` is "" for a role's or a group's row. With no `row_id`,
# `v0` has the catalog's text. Adjacent rows with the same `step` changed together: in one
# transaction or, for plain SQL on SQLite, by the same kind of statement.
undo = _table(
    "rolegate_undo",
    _key("id", Serial),
    *_texts("step", "workspace", "user_id"),
    _required("time", Moment),
    _required("revision", sa.BigInteger),
    sa.Column("row_id", sa.BigInteger),
    *(sa.Column(cell.name, sa.Text) for cell in RULES["roles"].c[1:]),
)

# For each owner of a key or an app, when their last role ends by the rules as last reviewed.
membership_ends = _table(
    "rolegate_membership_end", _key("workspace"), _key("user_id"), _required("time", Moment)
)

# The fields after the key are those of `holds.Presence`.
presence = _table(
    "rolegate_sighting",
    _key("user_id"),
    _key("workspace"),
    sa.Column("in_database", sa.Boolean),
    sa.Column("folder", sa.Text),
    sa.Column("missed", Moment),
)

history = _table(
    "rolegate_history",
    _key("id", Serial),
    _required("time", Moment),
    *_texts("revision", "caller", "actor", "action", "workspace", "user_id"),
    # Lists of events; see event_json.py.
    _required("added_events", sa.JSON),
    _required("removed_events", sa.JSON),
    _required("on_behalf", sa.Boolean, server_default=sa.false()),
    _required("actor_key_id", server_default=""),
    _required("actor_app", server_default=""),
    sa.Column("catalog_before", sa.Text),  # in one entry of each change to the catalog
)

# The workspace's history is incomplete before `time`. A gap for "*" applies to every workspace.
history_gaps = _table(
    "rolegate_history_gap", _key("workspace"), _key("cause"), _required("time", Moment)
)

# One row, with the state up to which every change has a history entry or a gap. A migration that
# alters tables must set `layout` to NULL, which accepts whichever layout is found next.
history_marks = _table(
    "rolegate_history_mark",
    _key("revision", sa.BigInteger, autoincrement=False),
    sa.Column("layout", sa.Text),
)

# When the present workspace with a name began, if an RPC has ever created or deleted that name.
workspace_starts = _table(
    "rolegate_workspace_start",
    _key("workspace"),
    _required("revision", sa.BigInteger),
    _required("history_id", sa.BigInteger),
    _required("time", Moment),
)

# What each folder held when it was last applied. `source` is the id of an export. All other folders
# count as versions of one folder, whose source is "".
applied = _table(
    "rolegate_applied",
    _key("source"),
    _key("part"),
    _required("revision", sa.BigInteger),
    *_texts("lines", "catalog", "withdrawn"),
)

# The features that a replica must know before it may answer; see features.py.
required_features = _table("rolegate_required_feature", _key("name"))

# The outcomes of changes, by request id, so that a retry changes nothing.
# For a request that made an API key, `revision` holds the key's id.
requests = _table(
    "rolegate_request",
    _key("id"),
    _required("time", Moment),
    *_texts("fingerprint", "revision"),
    _required("changed", sa.Boolean),
)


def _restrictions() -> tuple[sa.Column[Any], ...]:
    allowlists = sa.Column("scopes", Words), sa.Column("addresses", Words)
    return *allowlists, sa.Column("expire_time", Moment)


def _workspaces() -> tuple[sa.Column[Any], ...]:
    """`sole_workspace` is set if the user approved only one, but not if the others were revoked.

    Nothing reads or writes `default_workspace`.
    """
    texts = (sa.Column(name, sa.Text) for name in ("sole_workspace", "default_workspace"))
    return _required("workspaces", Words), *texts


def _holds() -> sa.Column[Any]:
    """Maps each workspace with a hold to that hold's "id" and "time". It is NULL with no hold."""
    return sa.Column("holds", Words)


api_keys = _table(
    "rolegate_api_key",
    _key("id"),
    *_texts("token_hash", "user_id", "workspace", "name"),
    _required("create_time", Moment),
    *_restrictions(),
    sa.Column("use_time", Moment),
    _holds(),
)

approvals = _table(
    "rolegate_approval",
    _key("id"),
    *_texts("user_id", "app", "name"),
    *_workspaces(),
    _required("approve_time", Moment),
    *_restrictions(),
    _required("redirect_uri", server_default=""),
    sa.Column("use_times", Words),  # for each workspace, in ISO 8601
    _holds(),
)

# SQLite cannot index the items of a list, so there triggers keep a row for each of an approval's
# workspaces. On PostgreSQL, which can, the table stays empty.
approval_workspaces = _table(
    "rolegate_approval_workspace", *map(_key, ("workspace", "user_id", "app"))
)

# `kind` is "key" or "app", and `id` is the key's or the app's. At `expire_time` it is forgotten.
ended_secrets = _table(
    "rolegate_ended_secret",
    _key("token_hash"),
    *_texts("kind", "user_id", "id"),
    _required("workspaces", Words),
    _required("expire_time", Moment),
)

# What gateways have encrypted; see vault.proto.
vault_items = _table(
    "rolegate_vault_item",
    *map(_key, ("user_id", "workspace", "vault", "name")),
    _required("key_id"),
    _required("ciphertext", sa.LargeBinary),
    _required("version", sa.BigInteger),
    _required("create_time", Moment, default=now),
    sa.Column("due_time", Moment),
    sa.Column("lease_holder", sa.Text),
    sa.Column("lease_end", Moment),
)

# `standing` is "new", "approved" or "removed", and `time` is since when.
clients = _table(
    "rolegate_oauth_client",
    _key("id"),
    *_texts("name", "auth_method", "secret_hash", "standing"),
    _required("redirect_uris", Words),
    _required("refreshes", sa.Boolean),
    _required("time", Moment),
)


def _code_binding() -> tuple[sa.Column[Any], ...]:
    texts = _texts("redirect_uri", "code_challenge", "resource")
    return *texts, _required("redirect_uri_omitted", sa.Boolean)


# Authorization requests. An answered one is kept briefly under another `id_hash`, with its
# `grant_id` if the user agreed.
authorizations = _table(
    "rolegate_oauth_authorization",
    _key("id_hash"),
    sa.Column("client_id", sa.ForeignKey(clients.c.id, ondelete="CASCADE"), nullable=False),
    _required("client_approved", sa.Boolean),
    *_code_binding(),
    sa.Column("state", sa.Text),
    sa.Column("scopes", Words),
    _required("expire_time", Moment),
    sa.Column("answer", sa.Text),
    sa.Column("grant_id", sa.ForeignKey("rolegate_oauth_grant.id", ondelete="CASCADE")),
)

# One consent: first its code, then its refresh tokens. `use_by` is when the newest of these lapses.
grants = _table(
    "rolegate_oauth_grant",
    _key("id"),
    sa.Column("approval_id", sa.ForeignKey(approvals.c.id, ondelete="CASCADE"), nullable=False),
    _required("code_hash"),
    *_code_binding(),
    _required("code_spent", sa.Boolean),
    sa.Column("chain_hash", sa.Text),
    sa.Column("refresh_hash", sa.Text),
    sa.Column("refresh_salt", sa.Text),
    _required("use_time", Moment),
    _required("use_by", Moment),
    *_workspaces(),
    *_restrictions(),
)

# A token allows what was approved when it was issued, less whatever has been revoked since.
app_tokens = _table(
    "rolegate_app_token",
    _key("token_hash"),
    sa.Column("approval_id", sa.ForeignKey(approvals.c.id, ondelete="CASCADE"), nullable=False),
    *_workspaces(),
    _required("resource"),
    _required("create_time", Moment),
    *_restrictions(),
    sa.Column("grant_id", sa.ForeignKey(grants.c.id, ondelete="CASCADE")),
)

# The directory. The first columns of these four tables are the fields of a class in people.py.
profiles = _table(
    "rolegate_person",
    *map(_key, ("workspace", "user_id")),
    *_texts("display_name", "email"),
    _required("by_scim", sa.Boolean),
    _required("folded", default=_folded_profile),  # for searches, since SQLite folds only A to Z
)
suspensions = _table(
    "rolegate_suspension",
    *map(_key, ("workspace", "user_id", "source")),
    _required("reason"),
    _required("create_time", Moment, default=now),
)
in_groups = _table(
    "rolegate_in_group",
    *map(_key, ("workspace", "user_id", "group_name", "source")),
    sa.Column("expire_time", Moment),
)
managed_groups = _table("rolegate_managed_group", _key("workspace"), _key("group_name"))

# At most one row, with the key under which the suspensions of erased people are hashed.
hash_keys = _table("rolegate_hash_key", _key("secret"))

# `touched` maps workspaces to the subjects whose facts changed, or to null for all of them. A row
# with no `touched` stands for the whole directory, and is always the oldest.
directory_revisions = _table(
    "rolegate_directory_revision",
    _key("revision", sa.BigInteger, autoincrement=False),
    _required("stamp"),
    sa.Column("touched", Words),
)

# Each unfinished erasure, by the person's `hashed_id`; see erasure/steps.py.
erasures = _table("rolegate_erasure", _key("hash"), _required("progress", sa.JSON))
# The `hashed_id` of each erased id and email, so that an apply does not bring their lines back.
erased = _table("rolegate_erased", _key("hash"))

scim_tokens = _table(
    "rolegate_scim_token",
    _key("id"),
    *_texts("token_hash", "workspace", "name", "user_id_attribute"),
    *(_required(name, Words) for name in ("prefixes", "domains")),
    _required("create_time", Moment),
    sa.Column("use_time", Moment),
)

# A SCIM user or group. `name` is the user id, or the group's name. `collection` repeats `kind` and
# `workspace` for the index that lists use. If that index had those two columns, PostgreSQL would
# also use it to look up names during a first sync, before it has statistics.
scim_resources = _table(
    "rolegate_scim_resource",
    _key("id"),
    *_texts("workspace", "kind", "name", "collection", "user_id_attribute"),
    _required("document", Words),
    *(_required(name, Moment) for name in ("create_time", "update_time")),
)

# The values by which a filter finds a resource.
scim_terms = _table(
    "rolegate_scim_term",
    _key("digest"),
    _key("resource_id", sa.ForeignKey(scim_resources.c.id, ondelete="CASCADE")),
)

# `event` is the Invitation as the history stores it, and `sent_with` the rest of its Sender.
invitations = _table(
    "rolegate_invitation",
    _key("id"),
    *_texts("token_hash", "workspace", "user_id", "email", "sender"),
    *(_required(name, sa.JSON) for name in ("event", "sent_with")),
    *(_required(name, Moment) for name in ("create_time", "expire_time")),
)

# A person's allowed calls of an entry that has a limit; see calls/counts.py. The workspace is ""
# for a public entry's calls in workspaces of which they are no member.
counted_calls = _table(
    "rolegate_counted_call",
    *map(_key, ("workspace", "user_id", "entry")),
    _key("serial", sa.BigInteger),
    _required("time_us", sa.BigInteger),
)

# The fields of a `WaitingCall`. `revision` is that of its check, unless rules come from files.
waiting_calls = _table(
    "rolegate_waiting_call",
    _key("id"),
    *_texts("workspace", "user_id", "key_id", "app", "credential_name"),
    *_texts("tool", "digest", "state", "decider", "reason"),
    _required("decider_groups", sa.JSON),
    *(_required(name, Moment) for name in ("create_time", "expire_time")),
    sa.Column("revision", sa.BigInteger),
    _required("objects", sa.JSON),
    _required("arguments"),
)

# In the decision log, times are microseconds since 1970, which are easy to group by.
# The writer picks `serial`, so it can safely resend a row when it does not know if that arrived.
# `details` is empty, or a JSON object with the rarer keys of a line in the file log.
decisions = _table(
    "rolegate_decision",
    *(_key(name, sa.BigInteger) for name in ("time_us", "serial")),
    _required("workspace_revision", sa.BigInteger),
    *_texts("revision", "workspace", "user_id", "key_id", "app"),
    *_texts("name", "code", "call_id", "details"),
)

decision_gaps = _table(
    "rolegate_decision_gap",
    *(_key(name, sa.BigInteger) for name in ("end_us", "serial")),
    *(_required(name, sa.BigInteger) for name in ("start_us", "lost")),
)

# Each retention that a writer has asked for, and when one last did.
retentions = _table(
    "rolegate_decision_retention", _key("days", sa.Integer), _required("time_us", sa.BigInteger)
)
