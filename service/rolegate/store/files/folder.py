"""Reads a policy folder, with everything that is wrong in it."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import chain
from pathlib import Path

import webencodings

from rolegate.analysis.lint import as_in_a_folder, binds_addresses, no_addresses
from rolegate.common.own_files import own_files
from rolegate.common.protected import NOTHING, Protected
from rolegate.decision.compiler import compile_policy, recompile
from rolegate.decision.policy import Policy
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.formats.export_file import EXPORTED, read_exported
from rolegate.formats.lines import shown, split_lines
from rolegate.formats.rule_file import FILES, RuleFile
from rolegate.model import limits
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.model.rules import Rule
from rolegate.model.selection import Selection
from rolegate.store.parsed_policy import ParsedPolicy
from rolegate.store.shipped import MODEL_FILES, enforcers, model_problems

ADDRESSES, OBJECTS = FILES["addresses"], FILES["objects"]
REQUIRED_FILES = (CATALOG, FILES["roles"])
POLICY_FILES = (*REQUIRED_FILES, ADDRESSES)  # these are read whatever the catalog says
EDITED_FILES = (*POLICY_FILES, OBJECTS)
_OBJECTS_MODEL = "objects.conf"


def required_files(catalog: Catalog | None) -> tuple[str, ...]:
    """Returns the files that a folder with this catalog must have. Others count as empty."""
    return POLICY_FILES if catalog and binds_addresses(catalog) else REQUIRED_FILES


def files_read_under(catalog: Catalog | None) -> tuple[str, ...]:
    """Leaves out objects.csv if the catalog has no objects, since it may then be any other file."""
    return EDITED_FILES if catalog and catalog.objects else POLICY_FILES


def protected_with(folder: Path, *others: Path) -> Protected:
    """Returns the paths that no tool may touch. Each file is listed, as it may be a symlink."""
    return own_files(folder, *(folder / name for name in (*EDITED_FILES, *MODEL_FILES)), *others)


def read_folder(path: Path) -> ParsedPolicy:
    """Returns the policy with its problems. Raises Error only if there is no such folder."""
    parsed = parse_folder(*read_texts(path), protected_with(path))
    try:  # a running service has no use for this file
        if os.path.lexists(path / EXPORTED):
            parsed.exported = read_exported(read_text(path / EXPORTED))
    except InvalidPolicy as error:
        parsed.problems[:0] = error.problems
    return parsed


def read_texts(path: Path) -> tuple[dict[str, str], list[Problem]]:
    if path.is_file():
        raise Error(f"{path} is a file, not a policy folder with {', '.join(REQUIRED_FILES)}")
    if not path.is_dir():
        raise Error(f"there is no policy folder at {path}; `rolegate init {path}` writes one")
    texts = {}
    problems: list[Problem] = []
    for name in (*EDITED_FILES, *MODEL_FILES):
        try:
            # A broken symlink to addresses.csv is an unreadable file, not an absent one.
            expected = name in REQUIRED_FILES or (name == ADDRESSES and (path / name).is_symlink())
            if expected or (path / name).exists():
                texts[name] = read_text(path / name)
        except InvalidPolicy as error:
            problems += error.problems
    return texts, problems


def parse_folder(
    texts: Mapping[str, str], problems: list[Problem], protected: Protected = NOTHING
) -> ParsedPolicy:
    return Folder().edited(texts, problems)[0].parsed(protected)


@dataclass(frozen=True, slots=True)
class Folder:
    """One reading of a folder. The next is derived from it, and parses only what has changed."""

    texts: Mapping[str, str] = field(default_factory=dict)
    digests: Mapping[str, bytes] = field(default_factory=dict)  # of each file that is read
    catalog: Catalog | None = None
    files: Sequence[RuleFile] = tuple(map(RuleFile, FILES))
    problems: Sequence[Problem] = ()  # those that each file shows by itself
    compiled: Policy | None = None  # None if a file is unreadable, or the catalog is invalid

    @property
    def revision(self) -> str:
        """A digest of the files, and so the same on every replica."""
        return sha256(b"".join(self.digests.values())).hexdigest()[:12]

    def edited(
        self, texts: Mapping[str, str], unread: Sequence[Problem]
    ) -> tuple["Folder", Selection]:
        """Returns the folder with new texts and, if this one compiled, which rules may differ."""
        problems, catalog = list(unread), self.catalog
        for name in MODEL_FILES:
            if name in texts:
                problems += model_problems(name, texts[name])
        if catalog is None or texts.get(CATALOG) != self.texts[CATALOG]:
            try:
                catalog = read_catalog(texts[CATALOG]) if CATALOG in texts else None
            except InvalidPolicy as error:
                catalog = None
                problems += error.problems
        read = {name: texts.get(name, "") for name in files_read_under(catalog)}
        if OBJECTS not in read:
            problems = [p for p in problems if p.source not in (OBJECTS, _OBJECTS_MODEL)]
        missing = set(required_files(catalog)) - texts.keys()
        if ADDRESSES in missing and all(p.source != ADDRESSES for p in unread):
            fix = "create it, since the catalog has arguments that hold addresses"
            problems.append(Problem(ADDRESSES, 0, "the file is missing", fix=fix))
        readable = not missing and all(p.source not in read for p in unread)
        edits = [file.edited(read.get(FILES[file.model], ""), catalog) for file in self.files]
        files = [file for file, _ in edits]
        problems += (problem for file in files for problem in file.problems)
        digests = {
            name: self.digests[name]
            if name in self.digests and text == self.texts.get(name, "")
            else sha256(text.encode()).digest()
            for name, text in read.items()
        }
        folder, changed = Folder(texts, digests, catalog, files, problems), Selection()

        if catalog is None or not readable:
            return folder, changed
        if self.compiled is None:
            compiled = compile_policy(catalog, folder.rules(), enforcers(), folder.revision)
        else:
            changed = Selection.of(rule for _, rules in edits for rule in rules)
            rules = folder.rules_in(changed)
            compiled = recompile(self.compiled, changed, rules, folder.revision, catalog)
        return replace(folder, compiled=compiled), changed

    def rules(self) -> Iterator[Rule]:
        return chain.from_iterable(file.rules() for file in self.files)

    def rules_in(self, selection: Selection) -> list[Rule]:
        rules = self.rules() if selection else ()
        return [rule for rule in rules if rule.workspace in selection and selection.holds(rule)]

    def is_valid(self) -> bool:
        if self.compiled is None or errors_in(self.problems):
            return False
        found = as_in_a_folder(self.compiled.all_problems(), self.rules())
        return all(problem.warning for problem in found)

    def parsed(self, protected: Protected = NOTHING) -> ParsedPolicy:
        """Returns the policy with each problem at its line. It lints every rule, so it is slow."""
        parsed = ParsedPolicy(dict(self.texts), self.catalog, revision=self.revision)
        parsed.problems += self.problems
        for file in self.files:
            parsed.rules |= file.numbered()
        name = FILES["addresses"]
        if self.catalog and name in self.texts and all(p.source != name for p in self.problems):
            parsed.problems += no_addresses(parsed.rules, self.catalog)
        if self.catalog and not self.catalog.objects and self.texts.get(OBJECTS, "").strip():
            message = "this file is not read, since the catalog has no kinds of object"
            fix = f"name them under [objects] in {CATALOG}"
            parsed.problems.append(Problem(OBJECTS, 0, message, fix=fix, warning=True))
        parsed.compile(protected, self.compiled)
        return parsed


def read_text(path: Path) -> str:
    """Decodes a file as UTF-8, or as its byte order mark says. Raises InvalidPolicy."""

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
