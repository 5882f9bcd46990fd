"""Reads a policy folder, with everything that is wrong in it."""

import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path

import webencodings

from rolegate.analysis.lint import (
    granted_to_non_members,
    likely_mistakes,
    no_addresses,
    unreachable,
)
from rolegate.decision.policy import Policy
from rolegate.decision.validation import faults
from rolegate.formats.catalog_file import CATALOG, permissions_only, read_catalog
from rolegate.formats.lines import shown, split_lines
from rolegate.formats.rule_file import FILES, read_rules
from rolegate.model import limits
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.model.rules import Model, Rule, line_of, model_of
from rolegate.store.shipped import MODEL_FILES, enforcers, model_problems

POLICY_FILES = (CATALOG, *FILES.values())


@dataclass(slots=True)
class Folder:
    """What a folder, or a database, holds.

    `rules` has every well-formed rule, valid or not, with its line number or row id. `sources`
    names the file or table of each model.
    """

    texts: dict[str, str] = field(default_factory=dict)
    catalog: Catalog | None = None
    rules: dict[Rule, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    sources: Mapping[Model, str] = field(default_factory=lambda: FILES)
    revision: str = ""

    @property
    def readable(self) -> bool:
        """False if a file is missing or undecodable, or the catalog is invalid."""
        return self.catalog is not None and all(name in self.texts for name in POLICY_FILES)

    def policy(self) -> Policy:
        """Raises InvalidPolicy if there is any error."""
        if self.catalog is None or errors_in(self.problems):
            raise InvalidPolicy(self.problems)
        return Policy.build(self.catalog, self.rules, enforcers(), self.revision)

    def sound_rules(self) -> list[Rule]:
        """Those at which there is no error."""
        invalid = {(problem.source, problem.line) for problem in errors_in(self.problems)}
        return [rule for rule in self.rules if not invalid or self.place(rule) not in invalid]

    def in_force(self) -> Policy | None:
        """What a service started on this would decide by, if anything.

        It does not start on an invalid folder, but in a database it passes over invalid rows.
        """
        if self.catalog is None or (self.sources == FILES and errors_in(self.problems)):
            return None
        return Policy.build(self.catalog, self.sound_rules(), enforcers(), self.revision)

    def validate(self) -> None:
        """Adds what is wrong with the rules taken together, and what is likely a mistake."""
        known = self.catalog or permissions_only(self.texts.get(CATALOG, ""))
        found = [*faults(self.rules, known), *likely_mistakes(self.rules)]
        # What seems to be lacking may be on a line that could not be read.
        if all(problem.source != FILES["roles"] for problem in errors_in(self.problems)):
            found += granted_to_non_members(self.rules)
            if self.catalog:
                self.problems += unreachable(self.rules, self.catalog, self.texts.get(CATALOG, ""))
        lines = cache(lambda name: split_lines(self.texts[name]))
        for fault in found:
            name, number = self.place(fault.rule)
            text = lines(name)[number - 1] if name in self.texts else line_of(fault.rule)
            self.problems.append(
                Problem(name, number, fault.message, shown(text), fault.fix, fault.warning)
            )
        self.problems.sort(key=lambda problem: (problem.warning, problem.source, problem.line))

    def place(self, rule: Rule) -> tuple[str, int]:
        """The file and line, or the table and row, of one of the rules."""
        return self.sources[model_of(rule)], self.rules[rule]


def read_folder(path: Path) -> Folder:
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


def parse_folder(texts: Mapping[str, str], problems: list[Problem]) -> Folder:
    folder = Folder(dict(texts), problems=list(problems), revision=_revision(texts))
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
    folder.validate()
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
