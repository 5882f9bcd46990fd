"""What the commands say of a binding's depth, and of rolegate's own files."""

import pytest

from rolegate.cli.scan.bindings import Guesser
from rolegate.embedded import Engine
from rolegate.formats.catalog_file import read_catalog
from rolegate.model.problems import InvalidPolicy
from tests.cli.in_process import run
from tests.support import files
from tests.support.rpc import verdict


@pytest.fixture
def folder(tmp_path):
    return files.write(tmp_path / "policy")


def depths(tool, objects):
    head = '[permissions]\n[objects]\nfile = "path"\nrepo = "name"\n'
    catalog = read_catalog(f'{head}[tools."{tool}"]\npublic = true\nobjects = {{ {objects} }}\n')
    return [binding.depth for binding in catalog.tools[tool].objects]


@pytest.mark.parametrize(
    ("tool", "objects", "expected"),
    [
        ("delete_file", 'path = "file:write"', ["unknown"]),
        ("deleteFileOrFolder", 'path = "file:write"', ["deep"]),
        ("trash", 'path = "file:write"', ["deep"]),
        ("search/read", 'path = "file:read"', ["unknown"]),
        ("git_log", 'repo_path = "file:read"', ["unknown"]),
        ("compare", 'a = "file:read", b = "file:read"', ["unknown", "unknown"]),
        ("delete", 'path = "file:write", repo = "repo:write"', ["deep", "unknown"]),
        ("searchFiles", 'path = "file:read"', ["deep"]),
        ("rename_file", 'path = "file:write"', ["deep"]),
        ("save", 'folder = "file:write"', ["deep"]),
        ("convert", 'a = "file:read:shallow", b = "file:write"', ["shallow", "deep"]),
    ],
)
def test_a_binding_that_states_no_depth_is_deep_if_its_tool_takes_folders(tool, objects, expected):
    assert depths(tool, objects) == expected


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("file:read:shalow", 'only ":shallow" or ":deep"'),
        ("file:shallow", "is not bound as"),
        ("repo:read:shallow", "only a path can be shallow"),
        ("address:read:deep", "only a path can be deep"),
    ],
)
def test_a_wrong_depth_is_an_error(binding, words):
    with pytest.raises(InvalidPolicy) as caught:
        depths("tool", f'it = "{binding}"')
    assert words in str(caught.value.problems[0])


def test_explain_offers_the_whole_folder_but_never_rolegates_files(folder):
    def explain(user, path):
        flags = ["--arg", f"path={path}", "--policies", folder, "--json"]
        return run("explain", user, "acme", "export", *flags).json

    below = explain("rita", "/hr")
    assert "reaches all below" in below["steps"][-1]["message"]
    [remedy] = below["remedies"]
    assert [line["text"] for line in remedy["lines"]] == ["p, rita, acme, file, /hr/**, read"]
    assert remedy["sufficient"] and not remedy["wide_patterns"]
    for user, tells in (("olga", True), ("rita", False)):
        own = explain(user, folder.parent)
        assert "rolegate's own files" in own["steps"][-1]["message"] and not own["remedies"]
        assert ("rolegate's own files" in own["refusal"]["message"]) == tells


def test_who_can_lists_only_the_grants_that_the_tool_can_use(folder):
    shown = run("who-can", "export", "acme", "--policies", folder).out
    assert "/mine/**" in shown and "/hr" not in shown


def test_diff_and_replay_see_a_change_of_depth(folder, tmp_path):
    with Engine(folder, decision_log=tmp_path / "log") as engine:
        refused = verdict(engine, "rita", "acme", "export", {"path": "/hr"}, audit_only=True)
    assert refused == "object_not_granted"
    draft = files.write(tmp_path / "draft", files.CATALOG.replace(":deep", ":shallow"))
    changed = run("diff", folder, draft)
    assert changed.code == 1 and "(deep)" in changed.out and "(shallow)" in changed.out
    assert "NEWLY ALLOWED: 1 call" in run("replay", tmp_path / "log", "--policies", draft).out


def test_validate_warns_of_grants_that_give_nothing_or_may_give_more(folder):
    def warnings(lines, catalog=files.CATALOG):
        files.write(folder, catalog, lines)
        report = run("validate", "--policies", folder, "--json").json
        assert report["valid"]
        return [p["message"] for p in report["problems"] if p["source"] == "objects.csv"]

    assert warnings(files.OBJECTS) == []
    [own] = warnings(f"p, ben, acme, file, {folder}/**, read\n")
    assert "gives nothing" in own
    [above] = warnings(files.OBJECTS + "p, ben, acme, file, /hr/pay.txt, read\n")
    assert '"/hr" to be a folder' in above and "read_file" in above
    only_deep = (
        files.CATALOG.partition("read_file")[0] + "export" + files.CATALOG.split("export")[1]
    )
    [idle] = warnings("p, ben, acme, file, /hr, read\n", only_deep)
    assert 'no tool can use "/hr" alone' in idle


@pytest.mark.parametrize(
    ("tool", "description", "depth"),
    [
        ("list_directory", "Lists a directory.", "shallow"),
        ("list_directory", "Lists a directory and its subdirectories.", "deep"),
        ("summarize", "Reads a path recursively.", "deep"),
        ("read_file", "Reads a file.", "unknown"),
    ],
)
def test_scan_guesses_a_depth(tool, description, depth):
    assert Guesser(tool, description, []).depth == depth
