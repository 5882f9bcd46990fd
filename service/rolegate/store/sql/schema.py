"""The tables as the newest migration leaves them."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from rolegate.model.rules import Model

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


def _rule_table(name: str) -> sa.Table:
    cells = (sa.Column(c, sa.String(255)) for c in ("ptype", "v0", "v1", "v2", "v3", "v4", "v5"))
    return sa.Table(name, metadata, sa.Column("id", sa.Integer, primary_key=True), *cells)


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

catalogs = sa.Table(
    "rolegate_catalog", metadata, _required("id", sa.Integer, primary_key=True), _required("text")
)

# Triggers add a row for each user whose rules a statement touches, in commit order. A row with no
# user means the whole workspace, or every rule if the workspace is "*". A change to the catalog is
# logged like one to a role of "*". The random stamp tells a revision from one with the same number
# in a restored database.
revisions = sa.Table(
    "rolegate_revision",
    metadata,
    _required("revision", Serial, primary_key=True),
    _required("stamp"),
    _required("workspace"),
    sa.Column("user_id", sa.Text),
)

# Triggers add what a row of casbin_rule was before each change that could end the membership of
# someone with a key or an app. `user_id` is "" for a role's or a group's row. With no `row_id`,
# `v0` has the catalog's text. Adjacent rows with the same `step` changed together: in one
# transaction or, for plain SQL on SQLite, by the same kind of statement.
undo = sa.Table(
    "rolegate_undo",
    metadata,
    _required("id", Serial, primary_key=True),
    *(_required(name) for name in ("step", "workspace", "user_id")),
    _required("time", Moment),
    _required("revision", sa.BigInteger),
    sa.Column("row_id", sa.BigInteger),
    *(sa.Column(cell.name, sa.Text) for cell in RULES["roles"].c[1:]),
)

# For each owner of a key or an app, when their last role ends by the rules as last reviewed.
membership_ends = sa.Table(
    "rolegate_membership_end",
    metadata,
    _required("workspace", primary_key=True),
    _required("user_id", primary_key=True),
    _required("time", Moment),
)

# The fields after the key are those of a Sighting.
sightings = sa.Table(
    "rolegate_sighting",
    metadata,
    _required("user_id", primary_key=True),
    _required("workspace", primary_key=True),
    sa.Column("in_database", sa.Boolean),
    sa.Column("folder", sa.Text),
    sa.Column("missed", Moment),
)

history = sa.Table(
    "rolegate_history",
    metadata,
    _required("id", Serial, primary_key=True),
    _required("time", Moment),
    *(
        _required(name)
        for name in ("revision", "caller", "actor", "action", "workspace", "user_id")
    ),
    # Lists of events; see event_json.py.
    _required("added_events", sa.JSON),
    _required("removed_events", sa.JSON),
    _required("on_behalf", sa.Boolean, server_default=sa.false()),
    _required("actor_key_id", server_default=""),
    _required("actor_app", server_default=""),
    sa.Column("catalog_before", sa.Text),  # in one entry of each change to the catalog
)

# The workspace's history is incomplete before `time`. A gap for "*" applies to every workspace.
history_gaps = sa.Table(
    "rolegate_history_gap",
    metadata,
    _required("workspace", primary_key=True),
    _required("cause", primary_key=True),
    _required("time", Moment),
)

# One row, with the state up to which every change has a history entry or a gap. A migration that
# alters tables must set `layout` to NULL, which accepts whichever layout is found next.
history_marks = sa.Table(
    "rolegate_history_mark",
    metadata,
    _required("revision", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("layout", sa.Text),
)

# When the present workspace with a name began, if an RPC has ever created or deleted that name.
workspace_starts = sa.Table(
    "rolegate_workspace_start",
    metadata,
    _required("workspace", primary_key=True),
    _required("revision", sa.BigInteger),
    _required("history_id", sa.BigInteger),
    _required("time", Moment),
)

# What each folder held when it was last applied. `source` is the id of an export. All other folders
# count as versions of one folder, whose source is "".
applied = sa.Table(
    "rolegate_applied",
    metadata,
    _required("source", primary_key=True),
    _required("part", primary_key=True),
    _required("revision", sa.BigInteger),
    *(_required(name) for name in ("lines", "catalog", "withdrawn")),
)

# The features that a replica must know before it may answer; see features.py.
required_features = sa.Table(
    "rolegate_required_feature", metadata, _required("name", primary_key=True)
)

# The outcomes of changes, by request id, so that a retry changes nothing.
# For a request that made an API key, `revision` holds the key's id.
requests = sa.Table(
    "rolegate_request",
    metadata,
    _required("id", primary_key=True),
    _required("time", Moment),
    _required("fingerprint"),
    _required("revision"),
    _required("changed", sa.Boolean),
)


def _restrictions() -> tuple[sa.Column[Any], ...]:
    return (
        sa.Column("scopes", Words),
        sa.Column("addresses", Words),
        sa.Column("expire_time", Moment),
    )


def _workspaces() -> tuple[sa.Column[Any], ...]:
    """`sole_workspace` is set if the user approved only one, but not if the others were revoked.

    Nothing reads or writes `default_workspace`.
    """
    texts = (sa.Column(name, sa.Text) for name in ("sole_workspace", "default_workspace"))
    return _required("workspaces", Words), *texts


def _holds() -> sa.Column[Any]:
    """Maps each workspace with a hold to that hold's "id" and "time". It is NULL with no hold."""
    return sa.Column("holds", Words)


api_keys = sa.Table(
    "rolegate_api_key",
    metadata,
    _required("id", primary_key=True),
    *(_required(name) for name in ("token_hash", "user_id", "workspace", "name")),
    _required("create_time", Moment),
    *_restrictions(),
    sa.Column("use_time", Moment),
    _holds(),
)

approvals = sa.Table(
    "rolegate_approval",
    metadata,
    _required("id", primary_key=True),
    *(_required(name) for name in ("user_id", "app", "name")),
    *_workspaces(),
    _required("approve_time", Moment),
    *_restrictions(),
    _required("redirect_uri", server_default=""),
    sa.Column("use_times", Words),  # for each workspace, in ISO 8601
    _holds(),
)

# `kind` is "key" or "app", and `id` is the key's or the app's. At `expire_time` it is forgotten.
ended_secrets = sa.Table(
    "rolegate_ended_secret",
    metadata,
    _required("token_hash", primary_key=True),
    *(_required(name) for name in ("kind", "user_id", "id")),
    _required("workspaces", Words),
    _required("expire_time", Moment),
)

# `standing` is "new", "approved" or "removed", and `time` is since when.
clients = sa.Table(
    "rolegate_oauth_client",
    metadata,
    _required("id", primary_key=True),
    *(_required(name) for name in ("name", "auth_method", "secret_hash", "standing")),
    _required("redirect_uris", Words),
    _required("refreshes", sa.Boolean),
    _required("time", Moment),
)


def _code_binding() -> tuple[sa.Column[Any], ...]:
    texts = (_required(name) for name in ("redirect_uri", "code_challenge", "resource"))
    return *texts, _required("redirect_uri_omitted", sa.Boolean)


# Authorization requests. An answered one is kept briefly under another `id_hash`, with its
# `grant_id` if the user agreed.
authorizations = sa.Table(
    "rolegate_oauth_authorization",
    metadata,
    _required("id_hash", primary_key=True),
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
grants = sa.Table(
    "rolegate_oauth_grant",
    metadata,
    _required("id", primary_key=True),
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
app_tokens = sa.Table(
    "rolegate_app_token",
    metadata,
    _required("token_hash", primary_key=True),
    sa.Column("approval_id", sa.ForeignKey(approvals.c.id, ondelete="CASCADE"), nullable=False),
    *_workspaces(),
    _required("resource"),
    _required("create_time", Moment),
    *_restrictions(),
    sa.Column("grant_id", sa.ForeignKey(grants.c.id, ondelete="CASCADE")),
)
