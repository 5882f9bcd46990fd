"""Writes other people's text into a TOML file, where it stays text."""

import json

from rolegate.common.text import printable


def string(text: str) -> str:
    """JSON's escapes are TOML's too."""
    return json.dumps(text, ensure_ascii=False)


def comment(text: str) -> str:
    return f"# {printable(text, len(text))}\n"
