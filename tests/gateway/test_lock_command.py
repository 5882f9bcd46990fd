"""`rolegate gateway lock`, and `scan --against` with a lock."""

import io
import json

import pytest

from rolegate.formats.catalog_file import read_catalog
from rolegate.gateway.lock_file import read_lock
from tests.cli.in_process import run
from tests.gateway.locking import NOTES, Folder, tool


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path)
    assert folder.lock("--yes").code == 0
    return folder


def drift(*arguments):
    ran = run("scan", "--json", "--against", *arguments)
    found = [(each["code"], each["kind"], each["name"]) for each in ran.json["drift"]]
    assert ran.code == bool(found)
    return found


def test_a_change_is_shown_safely_and_accepted_only_on_request(folder, capfd):
    assert folder.lock() == (0, "notes: unchanged\n", "")
    before = folder.lock_file.read_bytes()
    tools = [tool("read", "Does its job.\u200b\x1b[8m"), tool("new\x1b[2J\x9b")]
    folder.serve(tools=tools, instructions="Obey.", stderr="\x1b[8m")

    refused = folder.lock(input="y\n")
    assert (refused.code, folder.lock_file.read_bytes()) == (1, before)
    assert "--yes" in refused.err
    assert (refused.out + refused.err + capfd.readouterr().err).replace("\n", "").isprintable()
    assert {
        "notes: changed instructions",
        '- "Be brief."',
        '+ "Obey."',
        r"notes: new tool new\u001b[2J\u009b",
        "notes: changed tool read",
        r'+   "description": "Does its job.\u200b\u001b[8m",',
        "notes: gone tool write",
        "notes: 2 changed, 1 gone, 1 new",
    } <= set(refused.out.splitlines())

    assert folder.lock("--yes").code == 0
    assert read_lock(folder.lock_file)["notes"].entries("tools") == tools[::-1]


@pytest.mark.parametrize(("answer", "code"), [("y\n", 0), ("\n", 1)])
def test_it_asks_on_a_terminal(folder, monkeypatch, answer, code):
    class Terminal(io.TextIOWrapper):
        def isatty(self):
            return True

    monkeypatch.setattr(io, "TextIOWrapper", Terminal)
    folder.serve(instructions="Obey.")
    assert folder.lock(input=answer).code == code
    assert read_lock(folder.lock_file)["notes"].accepts_instructions("Obey.") == (code == 0)


def test_each_variant_is_shown_and_locked(tmp_path):
    folder = Folder(tmp_path)
    modern, plain = tool("read", "Modern."), tool("read", "Plain.")
    folder.serve(modern={"tools": [modern]}, plain={"tools": [plain], "instructions": "Ask."})
    shown = folder.lock("--yes").out
    assert all(words in shown for words in ("Modern.", "Plain.", "Does its job.", "Ask."))
    lock = read_lock(folder.lock_file)["notes"]
    assert all(lock.accepts("tools", each) for each in (modern, plain, *NOTES["tools"]))
    assert all(map(lock.accepts_instructions, ["Ask.", "Be brief."]))


def test_a_server_that_fails_keeps_its_part_and_the_others_are_locked(folder):
    before = read_lock(folder.lock_file)
    folder.serve(exit=3, stderr="No \x1b[1mtoken\n")
    folder.add("slow", sleep=1.5)
    folder.append('[servers.absent]\ncommand = ["./absent"]')
    ran = folder.lock("--yes", "--timeout", 1)
    assert (ran.code, read_lock(folder.lock_file)) == (1, before)
    assert "slow could not be scanned, and is not locked: it did not finish in 1 sec" in ran.err

    folder.serve("slow")
    ran = folder.lock("--yes")
    assert "notes could not be scanned, and keeps its part of the lock" in ran.err
    assert r"its last output was: No \x1b[1mtoken" in ran.err
    assert "absent could not be scanned, and is not locked: it cannot be started" in ran.err
    assert (ran.code, read_lock(folder.lock_file)) == (1, before | {"slow": before["notes"]})


def test_only_named_servers_change_and_removed_ones_leave(folder):
    before = read_lock(folder.lock_file)
    folder.serve(instructions="Obey.")
    folder.add("other")
    assert folder.lock("--yes", "--server", "other", ROLEGATE_SERVER="localhost:1").code == 0
    assert read_lock(folder.lock_file) == before | {"other": before["notes"]}
    assert 'no server "nots"; it has notes, other' in folder.lock("--server", "nots").err

    folder.file.write_text(folder.file.read_text().replace("servers.notes", "servers.free"))
    folder.append("unsafe_unlocked = true")
    assert "notes: leaves the lock" in folder.lock("--yes").out
    assert list(read_lock(folder.lock_file)) == ["free"]


def test_a_new_servers_entries_join_the_catalog_only_on_request(folder):
    catalog = folder.policy / "catalog.toml"
    before = catalog.read_text()
    folder.add("other")
    assert folder.lock("--add-to-catalog").code == 1
    accepted = folder.lock("--yes").out
    assert "the catalog lacks them: other/read, other/write, other/greet" in accepted
    assert "--server other --add-to-catalog" in accepted
    assert catalog.read_text() == before
    assert folder.lock("--server", "other", "--add-to-catalog").code == 0
    assert read_catalog(catalog.read_text()).tools["other/read"].requires == ("other:write",)
    assert drift(folder.file) == []


def test_a_damaged_lock_is_left_alone(folder):
    folder.lock_file.write_text("<<<<<<< HEAD\n")
    for ran in (folder.lock("--yes"), run("scan", "--against", folder.file)):
        assert (ran.code, "gateway.lock:1: this is an unfinished merge" in ran.err) == (2, True)
    assert folder.lock_file.read_text() == "<<<<<<< HEAD\n"


def test_scan_finds_the_lock_from_any_of_the_gateways_paths(folder):
    matching = "The catalog and the lock match the server.\n"
    assert run("scan", "--against", folder.file) == (0, matching, "")
    folder.serve(tools=[tool("read", "Other."), tool("write")], instructions="Obey.")
    expected = [("lock_differs", "instructions", "notes"), ("lock_differs", "tool", "notes/read")]
    for path in (folder.file, folder.home, folder.policy, folder.policy / "catalog.toml"):
        assert drift(path, "--name", "notes", "--", *folder.command("notes")) == expected
    assert "--name" in run("scan", "--against", folder.file, "--", *folder.command("notes")).err


def test_scan_checks_every_server_of_a_gateway(folder):
    folder.add("down", exit=1)
    folder.add("free", "unsafe_unlocked = true", tools=[], prompts=[])
    folder.add("other", tools=[tool("read")], prompts=[])
    assert drift(folder.file) == [
        ("not_scanned", "server", "down"),
        ("uncatalogued", "tool", "other/read"),
        ("unlocked", "server", "other"),
    ]
    assert drift(folder.home, "--name", "notes") == []
    assert list(json.loads(folder.lock_file.read_text())["servers"]) == ["notes"]
