"""A policy as it was read from a folder or a database, with everything that is wrong in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from rolegate.analysis import lint, pattern_typos
from rolegate.common.protected import Protected
from rolegate.decision.compiler import compile_policy
from rolegate.decision.directory import NO_DIRECTORY, Directory
from rolegate.decision.policy import Policy
from rolegate.formats.catalog_file import CATALOG, permissions_only
from rolegate.formats.export_file import Exported
from rolegate.formats.lines import shown, split_lines
from rolegate.formats.rule_file import FILES
from rolegate.model.catalog import Catalog
from rolegate.model.names import ANY
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.model.rules import GroupMembership, Model, PermissionGrant, Rule, line_of, model_of
from rolegate.store.shipped import enforcers


@dataclass(slots=True)
class ParsedPolicy:
    """`rules` maps every well-formed rule, valid or not, to its line number or row id.

    `sources` names the file or table of each Casbin model.
    """

    texts: dict[str, str] = field(default_factory=dict)
    catalog: Catalog | None = None
    rules: dict[Rule, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    sources: Mapping[Model, str] = field(default_factory=lambda: FILES)
    revision: str = ""
    stamp: str = ""  # of a database's revision
    identity: str = ""  # of a database, and of its copies
    exported: Exported | None = None  # if `export` wrote the folder
    directory: Directory = NO_DIRECTORY  # a database's. It is in neither `rules` nor `in_force`
    _compiled: Policy = field(init=False, repr=False)

    def compile(self, protected: Protected, compiled: Policy | None = None) -> None:
        """Compiles the rules, and adds their errors and warnings. Call it once all is read."""
        compiled = compiled or compile_policy(
            self.catalog or self._stand_in_catalog(), self.rules, enforcers(), self.revision
        )
        self._compiled = replace(compiled, protected=protected)
        found = self._compiled.all_problems()
        if self.catalog is None:  # nothing says which kinds there are
            found = [problem for problem in found if model_of(problem.rule) != "objects"]
        if self.sources == FILES:
            found = list(lint.as_in_a_folder(found, self.rules))
        catalog, text = self.catalog, self.texts.get(CATALOG, "")
        has_groups = catalog is None or catalog.groups
        found += lint.likely_mistakes(self.rules, has_groups)
        # What seems to be lacking may be on a line that could not be read.
        unread = {problem.source for problem in errors_in(self.problems)}
        if FILES["roles"] not in unread:
            found += lint.granted_to_non_members(self.rules, has_groups)
            self.problems += lint.unreachable(self._compiled, text)
            self.problems += lint.unapprovable(self._compiled, text)
            self.problems += lint.unshared_owner_role(self._compiled, text)
        if catalog and catalog.groups and unread.isdisjoint(FILES.values()):
            found += lint.empty_groups(self.rules)
        if catalog and catalog.objects and FILES["objects"] not in unread:
            self.problems += lint.no_objects(self.rules, catalog, text)
            found += lint.doubtful_paths(self.rules, self._compiled)
        if catalog:
            invalid = {problem.rule for problem in self._compiled.all_problems()}
            found += (
                p for p in pattern_typos.in_grants(self.rules, catalog) if p.rule not in invalid
            )
            self.problems += pattern_typos.in_protections(catalog, text)
        lines = cache(lambda name: split_lines(self.texts[name]))
        if catalog and catalog.renamed and FILES["roles"] in self.texts:
            found += lint.old_names(self.rules, catalog, lines(FILES["roles"]))
        for problem in found:
            name, number = self.location(problem.rule)
            text = lines(name)[number - 1] if name in self.texts else line_of(problem.rule)
            self.problems.append(problem.at(name, number, shown(text)))
        self.problems.sort(key=lambda problem: (problem.warning, problem.source, problem.line))

    def in_force(self) -> Policy | None:
        """Returns the policy that a service would use, or None if it would not start.

        A service refuses a folder with any error, but skips a database's invalid rows.
        """
        if self.catalog is None or (self.sources == FILES and errors_in(self.problems)):
            return None
        return self._compiled

    def policy(self) -> Policy:
        """Returns `in_force`, or raises InvalidPolicy if there is none."""
        if (policy := self.in_force()) is None:
            raise InvalidPolicy(self.problems)
        return policy

    def valid_rules(self) -> list[Rule]:
        invalid = {problem.rule for problem in self._compiled.all_problems()}
        return [rule for rule in self.rules if rule not in invalid]

    def shared_problems(self) -> list[Problem]:
        """Returns a folder's problems, without those that concern only single workspaces."""
        own = {self.location(rule) for rule in self.rules if rule.workspace != ANY}
        files = FILES["addresses"], FILES["objects"]
        return [p for p in self.problems if p.source not in files and (p.source, p.line) not in own]

    def location(self, rule: Rule) -> tuple[str, int]:
        """Returns a rule's file and line, or its table and row."""
        return self.sources[model_of(rule)], self.rules[rule]

    def _stand_in_catalog(self) -> Catalog:
        """Makes up a catalog in place of an invalid one, so that the rules can still be checked."""
        granted = (rule.permission for rule in self.rules if isinstance(rule, PermissionGrant))
        catalog = permissions_only(self.texts.get(CATALOG, ""))
        catalog = catalog or Catalog(dict.fromkeys(granted, ""), {})
        return replace(catalog, groups=any(isinstance(r, GroupMembership) for r in self.rules))
