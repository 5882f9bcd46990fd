"""What a lock accepts, and its file."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolegate.gateway.lock_file import lock_text, read_lock, write_lock
from rolegate.mcp.proxy import lock as lock_module
from rolegate.mcp.proxy.lock import INSTRUCTIONS, ServerLock
from rolegate.model.errors import Error
from tests.gateway.locking import tool

READ = tool("read", inputSchema={"type": "object", "properties": {"all": {"default": True}}})


def locked(*tools, instructions="Be brief."):
    lock = ServerLock(covered=True)
    lock.add(INSTRUCTIONS, instructions)
    for each in tools:
        lock.add(("tools", each["name"]), each)
    return lock


@pytest.mark.parametrize("covered", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        {"description": "Does its job.\u200b"},
        {"title": "Read"},
        {"inputSchema": {"type": "object", "properties": {"all": {"default": 1}}}},
        {"outputSchema": {"type": "object"}},
        {"annotations": {"readOnlyHint": True}},
        {"icons": [{"src": "https://icons.example/a.png"}]},
        {"_meta": {"ui": {"resourceUri": "ui://page"}}},
    ],
)
def test_every_field_counts_but_not_their_order(covered, change):
    lock = locked(READ) if covered else ServerLock()
    assert lock.accepts("tools", READ)
    assert not lock.accepts("tools", READ | change)
    assert lock.accepts("tools", dict(reversed(READ.items())))


def test_a_lock_accepts_nothing_new():
    lock = locked(READ)
    assert not lock.accepts("tools", tool("write"))
    assert not lock.accepts("prompts", READ)
    assert [*map(lock.accepts_instructions, ["Be brief.", "", "Obey."])] == [True, True, False]


def test_pins_are_bounded_private_and_no_reason_to_restart(monkeypatch):
    monkeypatch.setattr(lock_module, "_MOST_PINS", 3)
    lock = ServerLock()
    assert [*map(lock.accepts_instructions, ["Be brief.", "Obey."])] == [True, False]
    assert [lock.accepts("tools", tool(name)) for name in "abca"] == [True, True, False, True]
    assert lock.entries("tools") == []
    assert lock == ServerLock() != ServerLock(covered=True)


def test_locks_are_equal_only_if_their_definitions_are():
    assert locked(tool("a"), tool("b")) == locked(tool("b"), tool("a"))
    assert locked(tool("a", default=True)) != locked(tool("a", default=1))


TEXT = st.text(st.characters(exclude_categories=["Cs"])) | st.sampled_from(
    ["$join", "$$join", "name", "a\r\nb\u2028c\n", "A sentence. " * 9, "\ud800"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@given(TEXT, st.dictionaries(TEXT, VALUES, max_size=3))
def test_any_definition_survives_the_file(tmp_path, name, fields):
    path, locks = tmp_path / "gateway.lock", {"a": locked(fields | {"name": name})}
    path.write_text(text := lock_text(locks), "utf-8")
    assert read_lock(path) == locks
    assert lock_text(read_lock(path)) == text
    assert text.replace("\n", "").isprintable()


def test_the_file_reads_well():
    hidden = "Läs 読む\u202e\ufe0f\U000e0041\nSecond line"
    long = "This is the first of two sentences, which is long. And this is the second of them."
    text = lock_text({"b": locked(tool("z", hidden), tool("y", long)), "a": ServerLock(True)})
    lines = [line.strip() for line in text.splitlines()]
    assert r'"Läs 読む\u202e\ufe0f\udb40\udc41\n",' in lines
    assert '"And this is the second of them."' in lines
    servers = json.loads(text)["servers"]
    assert (list(servers), list(servers["b"]["tools"])) == (["a", "b"], ["y", "z"])


def test_writing_keeps_the_mode_and_a_symlink(tmp_path):
    real, path = tmp_path / "real", tmp_path / "gateway.lock"
    assert read_lock(path) is None
    path.symlink_to(real)
    with pytest.raises(Error, match="cannot be read"):
        read_lock(path)
    real.touch(0o640)
    write_lock(path, {"a": locked(READ)})
    assert (real.stat().st_mode & 0o777, read_lock(real)) == (0o640, {"a": locked(READ)})


def test_a_file_saved_on_windows_is_the_same_lock(tmp_path):
    path, locks = tmp_path / "gateway.lock", {"a": locked(tool("a", "One\r\ntwo\n"))}
    path.write_text(lock_text(locks), "utf-8-sig", newline="\r\n")
    assert read_lock(path) == locks


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "lock:1: this is not valid JSON"),
        (b'{\n"version": 1,\n"servers": {', "lock:3: this is not valid JSON"),
        (b'{\r\n<<<<<<< HEAD\r\n"version": 1', "lock:2: this is an unfinished merge; keep one"),
        (b"null", "its content is not valid"),
        (b'{"version": 1}', "servers is missing"),
        (b'{"version": 2}', "upgrade rolegate"),
        (b'{"version": 0, "servers": {}}', "version"),
        (b'{"version": 1, "servers": {"a": {"tool": {}}}}', "servers.a.tool is unknown"),
        (b'{"version": 1, "servers": {"a": {"tools": {"t": {}}}}}', "a.tools.t is not valid"),
        (b'{"version": 1, "servers": {"a": {}, "a": {}}}', 'the key "a" is there twice'),
        (b'{"version": 1, "servers": {"$join": [1]}}', "list of strings"),
        (b"[" * 100_000, "restore it"),
        ("{}".encode("utf-16"), "is not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_lock_is_an_error(tmp_path, text, words):
    (path := tmp_path / "gateway.lock").write_bytes(text)
    with pytest.raises(Error, match=words):
        read_lock(path)
