"""The performance targets, against which the full report in dist/bench judges a run.

Where the headline's targets are missed, the time or memory goes here:

- In process, every check takes a `stat` of each policy file, and a token adds a query. With the
  decision itself, that is already more than the target allows.
- Over HTTP, about two fifths is uvicorn and the kernel, a third is the check, and the rest is
  routing and reading JSON.
- In batches, carrying a check in gRPC and reading it out of protobuf take about all of the target.
- With 32 in flight, checks share a message, but each token is still hashed, looked up and noted.
- Unary CheckInvoke pays for the look-up of tokens. On the plain workload, it is at the target.
- `protect` adds a check and the guard to a tool that does nothing. The proxy is also a second
  server of the MCP SDK.
- Python with the service's libraries and no policy is already larger than OPA with all its data.
"""

from dataclasses import dataclass
from itertools import repeat
from operator import truediv
from statistics import median

from tests.bench import forms

WAYS = {"unary": "Unary checks", "stream": "32 at a time", "batch": "Batches of 100"}


@dataclass(frozen=True)
class Target:
    """Figures are named "section server field". With no `against`, the bound is absolute."""

    title: str  # may name the sizes of the scale
    figure: str
    against: str | None
    bound: float | None
    unit: str = "×"
    cheaper: bool = False  # the bound is a least saving, not a most cost

    def judge(self, series):
        """The measured value and whether it is within the bound; None if a figure is missing."""
        if self.figure not in series or (self.against and self.against not in series):
            return None
        # Round by round, since a shared machine's speed drifts.
        value = median(map(truediv, series[self.figure], series.get(self.against, repeat(1))))
        if self.cheaper:
            value = 1 / value
        if self.bound is None:
            return {"value": value, "met": None}
        return {"value": value, "met": value >= self.bound if self.cheaper else value <= self.bound}


def cheaper(title, figure, against, bound, how="cheaper"):
    return Target(title, figure, against, bound, f"× {how}", cheaper=True)


def _after_a_change(store, name, size):
    title = f"First check after a change in {store}, {{{size}:,}} workspaces"
    return Target(title, f"change {name} extra_ms", None, 10, " ms more")


def _large_changes(store, name):
    yield Target(
        f"SetMember and a check in {store}, among {{big_crowd:,}} members against 10",
        f"member {name} large_ms",
        f"member {name} small_ms",
        3,
    )
    yield Target(
        f"Removing {{hoard:,}} rows from {store}, against adding them",
        f"bulk {name} remove_ms",
        f"bulk {name} add_ms",
        1.5,
    )
    yield Target(
        f"Slowest check beside a large change in {store}, against its load",
        f"bulk {name} others_ms",
        f"bulk {name} load_ms",
        None,
    )


def _after_an_edit(name, size):
    title = f"The slowest kind of one-line edit at {{{size}:,}} rules, against a full load"
    return Target(title, f"edit {name} slowest_ms", f"edit {name} load_ms", 0.1)


def _with_groups(how, section, usual):
    plain, groups, grants = (f"{section} files {of}_cpu" for of in ("plain", "groups", "grants"))
    yield Target(f"50 groups and two objects, {how}, against the usual checks", groups, usual, 2.5)
    yield Target("The same, against checks with no argument", groups, plain, 2.5)
    yield Target("With 100 times the grants, against without", grants, groups, 1.2)


def _with_many(form, words):
    few, many = (f"forms files {form}_{size}" for size in forms.SIZES)
    return Target(f"{words.replace('`{user}`', 'the user')}, 1,000 against 10", many, few, 1.2)


def _with_decisions_in(store, name):
    for way, words in WAYS.items():
        on, off = (f"decisions {name} {way}_{state}" for state in ("on", "off"))
        yield Target(f"{words}, with the decision log in {store} against without", on, off, 1.3)
        if name == "postgresql":
            yield Target("The same, counting PostgreSQL's CPU", f"{on}_all", f"{off}_all", None)


def _memory_under(what, section):
    title = f"Memory over {{novelties:,}} checks with {what}, peak against the first tenth"
    return Target(title, f"{section} files growth", None, 1.05)


_OPA = "checks opa cpu"
_OURS = "checks files cpu"


def _by_token(section, server, words):
    for kind, token in (("key", "A key"), ("app", "An app token")):
        title = f"{token} against a user, {words}, CPU"
        yield Target(title, f"{section} {server} {kind}_cpu", f"{section} {server} user_cpu", 1.3)


def _rich(section, server, field, peer="opa"):
    """Two figures of the rich workload."""
    return f"{section} {server}-rich {field}", f"{section} {peer}-rich {field}"


HEADLINE = [
    cheaper("In process against OPA, wait", *_rich("lone", "engine", "p50"), 15, "sooner"),
    cheaper("The same, with no token", *_rich("lone-users", "engine", "p50"), 15, "sooner"),
    cheaper("Over HTTP against OPA, CPU", *_rich("lone", "http", "cpu"), 1.3),
    cheaper("The same, with no token", *_rich("lone-users", "http", "cpu"), 1.3),
    Target("Over HTTP against OPA, wait", *_rich("lone", "http", "p50"), 1.1),
    Target("The same, with no token", *_rich("lone-users", "http", "p50"), 1.1),
    cheaper("Batches of 100 against OPA's, CPU", "batches files cpu", "batches opa cpu", 5),
    *_by_token("tokens", "files-rich", "SQLite, alone"),
    *_by_token("tokens-32", "files-rich", "SQLite, 32 in flight"),
    *_by_token("tokens", "postgresql-rich", "PostgreSQL, alone"),
    *_by_token("tokens-32", "postgresql-rich", "PostgreSQL, 32 in flight"),
    Target(
        "A key's first check in a minute against a user's, SQLite, CPU",
        "first-use files-rich key_cpu",
        "first-use files-rich user_cpu",
        None,
    ),
    Target(
        "Unary `CheckInvoke` against grpcio doing nothing, CPU",
        *_rich("rich-unary", "files", "cpu", "nothing"),
        1.25,
    ),
    Target(
        "An MCP tool call with `protect` against none, wait",
        *_rich("mcp", "protect", "p50", "unguarded"),
        1.05,
    ),
    Target(
        "An MCP tool call through the proxy against none, wait",
        *_rich("mcp", "proxy", "p50", "unguarded"),
        1.5,
    ),
    Target("Memory against OPA", *_rich("rich-memory", "files", "megabytes"), 1.2),
    Target("`rolegate --help` against `import typer`", "startup help ms", "startup typer ms", 2),
]

TARGETS = [
    *HEADLINE,
    cheaper(
        "Over HTTP, against OPA tuned for speed", *_rich("lone", "http", "cpu", "opa-tuned"), None
    ),
    Target("Unary check, against doing nothing", "unary files cpu", "unary nothing cpu", 1.25),
    Target("Memory, against OPA", "memory files megabytes", "memory opa megabytes", 1.2),
    cheaper("Checks, against OPA", _OURS, _OPA, 6),
    cheaper("Checks, against OPA tuned for speed", _OURS, "checks opa-tuned cpu", None),
    cheaper("Checks, against Cerbos", _OURS, "checks cerbos cpu", None),
    cheaper("Checks on PostgreSQL, against OPA", "checks postgresql cpu", _OPA, 3),
    cheaper("The same, counting PostgreSQL's CPU", "checks postgresql all_cpu", _OPA, None),
    cheaper("Batches, against OPA's single checks", "batches files cpu", _OPA, 10),
    Target("First pass, against OPA's single checks", "cold files cpu", _OPA, 1.5),
    Target("First pass, against OPA's batches", "cold files cpu", "batches opa cpu", None),
    Target(
        "One at a time, p50, against doing nothing",
        "latency files p50",
        "latency nothing p50",
        1.25,
    ),
    Target("One at a time, p50, against OPA", "latency files p50", "latency opa p50", None),
    Target("One at a time, CPU, against OPA", "latency files cpu", "latency opa cpu", None),
    Target("One at a time, p50, against Cerbos", "latency files p50", "latency cerbos p50", None),
    Target("Unary check, against OPA", "unary files cpu", _OPA, None),
    Target("Unary check, against Cerbos", "unary files cpu", "checks cerbos cpu", None),
    Target("Tool list, against doing nothing", "lists files cpu", "lists nothing cpu", 1.25),
    Target("Tool list, against OPA", "lists files cpu", "lists opa cpu", None),
    cheaper("Tool list, against Cerbos", "lists files cpu", "lists cerbos cpu", 10),
    Target(
        "{large:,} workspaces, against {usual:,}", "size files-large cpu", "size files cpu", 1.2
    ),
    Target("{rules:,} rules, against {few_rules:,}", "size files cpu", "size files-small cpu", 1.5),
    *_with_groups("32 in flight", "groups", _OURS),
    *_with_groups("in batches", "group-batches", "batches files cpu"),
    *(_with_many(form, words) for form, words in forms.FORMS.items()),
    Target(
        "Memory, against OPA tuned for speed",
        "memory files megabytes",
        "memory opa-tuned megabytes",
        None,
    ),
    _after_a_change("SQLite", "sqlite", "usual"),
    _after_a_change("SQLite", "sqlite-large", "large"),
    _after_a_change("PostgreSQL", "postgresql", "usual"),
    _after_a_change("PostgreSQL", "postgresql-large", "large"),
    *_large_changes("SQLite", "sqlite"),
    *_large_changes("PostgreSQL", "postgresql"),
    _after_an_edit("files", "rules"),
    _after_an_edit("files-large", "many_rules"),
    Target("First tool list with 2,000 tools and 300 roles", "wide files ms", None, 350, " ms"),
    Target(
        "Consent page for {usual:,} workspaces, against a tenth as many",
        "consent files large_ms",
        "consent files small_ms",
        12,
    ),
    Target(
        "100 Unicode addresses that are not granted, against ASCII",
        "unicode files unicode_cpu",
        "unicode files ascii_cpu",
        5,
    ),
    Target("First answer in a workspace of {crowd:,} members", "crowd files ms", None, 100, " ms"),
    Target(
        "Memory over {strangers:,} checks with unknown names, peak against the first tenth",
        "strangers files growth",
        None,
        1.05,
    ),
    _memory_under("unknown groups", "new-groups"),
    _memory_under("new objects", "new-objects"),
    Target("Checks with `--decision-log`, against without", "checks log cpu", _OURS, None),
    Target("Batches with it, against without", "batches log cpu", "batches files cpu", None),
    *_with_decisions_in("SQLite", "sqlite"),
    *_with_decisions_in("PostgreSQL", "postgresql"),
    Target("Checks with `--metrics`, against without", "checks metrics cpu", _OURS, None),
]
