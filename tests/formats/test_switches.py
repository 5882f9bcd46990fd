import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolegate.formats.catalog_file import read_catalog
from rolegate.formats.switches import noted, switched, without_notes
from rolegate.model.catalog import EntryName

A, B = EntryName("tool", "a"), EntryName("tool", "b")
PERMISSIONS = 'permissions = { x = "X" }\n'
NEEDS, FROM = 'requires = ["x"]', 'from = "read"'
OTHER = "[tools.b]\npublic = true\n"

TABLES = [
    f"[tools.a]\n{NEEDS} # why\n\n# About b.\n{OTHER}",
    f"{OTHER}[tools.'a']\n  requires = [\n    'x', # why\n  ]\n",
    f"[tools.a]\npublic = true\n# About b.\n{OTHER}",
    f"[tools.a]\n{NEEDS}\n\n[tools.a.addresses]\n{FROM}\n{OTHER}",
    f"[tools.a]\naddresses.{FROM}\n{NEEDS}\n[prompts.a]\npublic = true\n{OTHER}",
    f"[tools.a.addresses]\n{FROM}\n{OTHER}[tools.a]\n{NEEDS}\n",
    f"[tools.a]\n{NEEDS}\n{OTHER}[prompts.a]\npublic = true\n[tools.a.addresses]\n{FROM}\n",
    f"[tools]\na.{NEEDS}\nb.public = true\n",
    f"[tools]\na.{NEEDS}\nb.public = true\na.addresses.{FROM}\n",
    f"tools.a.{NEEDS}\ntools.b.public = true\n",
    f"tools.a.{NEEDS}\ntools.b.public = true\n[tools.a.addresses]\n{FROM}\n",
]
# Editing these can move a space, or drop what the edit has made needless.
OTHER_FORMS = [
    f"{OTHER}[tools.a]\n{NEEDS}",
    f"{OTHER}[tools.a]\n{NEEDS} # why",
    f"[tools.a]\n{NEEDS}\ndisabled = false\n{OTHER}",
    f"[tools.a]\n{NEEDS}\ndisabled = '''before'''\n{OTHER}",
    f"[tools]\na = {{ {NEEDS} }} # why\nb = {{public=true}}\n",
    f"[tools]\na = {{disabled = 'before', {NEEDS}, addresses.{FROM}}}\nb.public = true\n",
    f"tools = {{ a = {{ {NEEDS} }}, b = {{ public = true }} }}\n",
    f"tools = {{ a.{NEEDS}, b.public = true, a.confirm = true }}\n",
    f"tools.a = {{{NEEDS}}}\ntools.b.public = true\n",
]


def reasons(text):
    return {name: entry.disabled for name, entry in read_catalog(text).tools.items()}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("form", TABLES + OTHER_FORMS)
def test_a_tool_is_switched_however_it_is_written(form, ending):
    text = (PERMISSIONS + form).replace("\n", ending)
    off = switched(switched(text, A, "one"), B, "two")
    assert reasons(off) == {"a": "one", "b": "two"}
    assert noted(off) == {A: "one", B: "two"}
    assert switched(off, A, "one") == off
    assert without_notes(off).count("#") == text.count("#")
    on = switched(switched(off, A, ""), B, "")
    assert (reasons(on), noted(on)) == ({"a": "", "b": ""}, {})
    if form in TABLES and ending != "\r":
        assert on == text


def test_the_line_goes_above_the_next_tools_comments():
    text = without_notes(switched(PERMISSIONS + TABLES[0], A, "INC-1"))
    assert f'{NEEDS} # why\ndisabled = "INC-1"\n\n# About b.\n' in text


@settings(max_examples=60)
@given(
    st.text("\\\"'#[]{}=, nu0é😀", min_size=1).filter(str.strip),
    st.sampled_from(TABLES + OTHER_FORMS),
)
def test_a_reason_and_a_name_stay_text(reason, form):
    name = EntryName("resource", "note://a.b/'\"\\#")
    text = PERMISSIONS + form + '\n[resources."note://a.b/\'\\"\\\\#"]\npublic = true\n'
    off, expected = switched(switched(text, A, reason), name, reason), tomllib.loads(text)
    expected["tools"]["a"]["disabled"] = expected["resources"][name.name]["disabled"] = reason
    assert (tomllib.loads(off), noted(off)) == (expected, {A: reason, name: reason})
