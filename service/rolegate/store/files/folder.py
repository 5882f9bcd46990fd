"""Reads a policy folder, with everything that is wrong in it."""

import stat
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

import webencodings

from rolegate.analysis.lint import (
    no_addresses,
)
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.formats.lines import shown, split_lines
from rolegate.formats.rule_file import FILES, read_rules
from rolegate.model import limits
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy, Problem
from rolegate.store.parsed_policy import ParsedPolicy
from rolegate.store.shipped import MODEL_FILES, model_problems

POLICY_FILES = (CATALOG, *FILES.values())


def read_folder(path: Path) -> ParsedPolicy:
    """Raises Error only if there is no such folder."""
    return parse_folder(*read_texts(path))


def read_texts(path: Path) -> tuple[dict[str, str], list[Problem]]:
    if path.is_file():
        raise Error(f"{path} is a file, not a policy folder with {', '.join(POLICY_FILES)}")
    if not path.is_dir():
        raise Error(f"there is no policy folder at {path}; `rolegate init {path}` writes one")
    texts = {}
    problems: list[Problem] = []
    for name in (*POLICY_FILES, *MODEL_FILES):
        try:
            if name in POLICY_FILES or (path / name).exists():
                texts[name] = read_text(path / name)
        except InvalidPolicy as error:
            problems += error.problems
    return texts, problems


def parse_folder(texts: Mapping[str, str], problems: list[Problem]) -> ParsedPolicy:
    folder = ParsedPolicy(dict(texts), problems=list(problems), revision=_revision(texts))
    for name in MODEL_FILES:
        if name in texts:
            folder.problems += model_problems(name, texts[name])
    try:
        if CATALOG in texts:
            folder.catalog = read_catalog(texts[CATALOG])
    except InvalidPolicy as error:
        folder.problems += error.problems
    for model, name in FILES.items():
        rules, unreadable = read_rules(model, texts.get(name, ""))
        folder.rules |= rules
        folder.problems += unreadable
    name = FILES["addresses"]
    if folder.catalog and name in texts and all(p.source != name for p in folder.problems):
        folder.problems += no_addresses(folder.rules, folder.catalog)
    folder.compile()
    return folder


def _revision(texts: Mapping[str, str]) -> str:
    """The same for the same files, on every replica."""
    digest = sha256()
    for name in POLICY_FILES:
        digest.update(sha256(texts.get(name, "").encode()).digest())
    return digest.hexdigest()[:12]


def read_text(path: Path) -> str:
    """UTF-8, or what a BOM declares. Raises InvalidPolicy."""

    def unreadable(message: str, fix: str, line: int = 0, text: str = "") -> InvalidPolicy:
        return InvalidPolicy([Problem(path.name, line, message, text, fix)])

    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise unreadable("this is not a file", "replace it with one")
        if status.st_size > limits.FILE_BYTES:
            raise unreadable("the file is over the limit of 256 MiB", "use --rules database")
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except FileNotFoundError:
        raise unreadable("the file is missing", f"create it in {path.parent}") from None
    except OSError as error:
        raise unreadable(
            f"the file cannot be read: {error.strerror}", "check its permissions"
        ) from None
    except UnicodeDecodeError as error:
        above = split_lines(error.object[: error.start].decode(error.encoding))
        rest = error.object[error.start :][:200].decode(error.encoding, "backslashreplace")
        message = f"the file is not {error.encoding.upper()}: it may be in a legacy code page"
        fix = 'save it as UTF-8 ("CSV UTF-8" in a spreadsheet)'
        line = shown(above[-1] + split_lines(rest)[0])
        raise unreadable(message, fix, len(above), line) from None
    return text
