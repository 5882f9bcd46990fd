"""What an approver is shown of a call's arguments is all of them, and hides nothing."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolegate.common.arguments import shown_arguments

TEXT = st.text(st.one_of(st.sampled_from('"\\,:{}[] \n\u202e\u0301'), st.characters(codec="utf-8")))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(TEXT, VALUES, max_size=3), st.booleans())
def test_what_is_shown_is_printable_and_reads_back_as_the_arguments(arguments, ascii_only):
    shown = shown_arguments(json.dumps(arguments, ensure_ascii=ascii_only))
    assert {json.loads(name): json.loads(value) for name, value in shown} == arguments
    assert all((name + value.replace("\n", "")).isprintable() for name, value in shown)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Zoë שלום 你好", "Zoë שלום 你好"),
        ("a\u202eb\u200b\u00a0", r"a\u202eb\u200b\u00a0"),
        ("\x1b[2J\x9b\x7f\r", r"\u001b[2J\u009b\u007f\r"),
        ("a\u3164\ufe0f\U000e0041\U000e0100", r"a\u3164\ufe0f\udb40\udc41\udb40\udd00"),
        ("e" + "\u0301" * 4, "e" + "\u0301" * 3 + r"\u0301"),
        (r"\u202e", r"\\u202e"),
    ],
)
def test_what_cannot_be_seen_is_spelled_out(text, shown):
    assert shown_arguments(json.dumps({text: text})) == [(f'"{shown}"', f'"{shown}"')]


def test_numbers_keep_their_digits_and_depth_costs_little():
    assert shown_arguments('{"a":0.10000000000000000001,"b":[1e400,{}]}') == [
        ('"a"', "0.10000000000000000001"),
        ('"b"', "[\n  1e400,\n  {}\n]"),
    ]
    [(_, deep)] = shown_arguments('{"a":' + "[" * 5000 + "7" + "]" * 5000 + "}")
    assert "7" in deep and len(deep) < 400_000
