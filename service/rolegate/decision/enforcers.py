"""Runs Casbin, which confirms every permission, address and object that a rule allows.

Casbin's `enforce` scans every rule, and remembers every name that it is asked about. So the index
in `roles.py` and `holders.py` hands it only the rules that could match, and refuses without it if
there are none. The member and workspace are replaced by placeholders, so that all who have the same
rules share one cached verdict.
"""

import logging
from collections.abc import Iterable
from functools import lru_cache
from threading import Lock
from typing import Any

import casbin

from rolegate.model.addresses import Access
from rolegate.model.names import ROLE_PREFIX
from rolegate.model.numbers import in_range
from rolegate.model.objects import ADDRESS

_MEMBER, _HERE = "member", "here"

# Threads that call `enforce` at once crash it or get wrong allows, even on separate enforcers.
_LOCK = Lock()


class _Enforcer(casbin.Enforcer):  # type: ignore[misc]
    """Parses its matcher only once, since parsing is most of the cost of a small `enforce`."""

    _matcher: Any = None

    def _get_expression(self, expr: str, functions: Any = None) -> Any:
        if self._matcher is None:
            self._matcher = super()._get_expression(expr, functions)
        return self._matcher

    def judge(self, rules: list[list[str]], *request: str) -> bool:
        self.model["p"]["p"].policy = rules
        return self.enforce(*request) is True


class Enforcers:
    def __init__(self, roles_model: str, addresses_model: str, objects_model: str) -> None:
        # An enforcer turns this off too, but only after its model has filled the host's log.
        logging.getLogger("casbin.policy").disabled = True
        self._roles = _Enforcer(casbin.Enforcer.new_model(text=roles_model))
        self._addresses = _Enforcer(casbin.Enforcer.new_model(text=addresses_model))
        self._objects = _Enforcer(casbin.Enforcer.new_model(text=objects_model))
        self._objects.add_function("inRange", in_range)
        # The default matching function makes loading links quadratic.
        self._roles.get_role_manager().add_matching_func(None)
        # Workspaces whose roles differ still ask many of the same questions.
        self.includes_memoised = lru_cache(maxsize=2048)(self.includes)
        self.covers = lru_cache(maxsize=8192)(self._covers)

    def includes(
        self,
        held: Iterable[str],
        links: Iterable[tuple[str, str]],
        grant: tuple[str, str],
        permission: str,
    ) -> bool:
        """Asks whether `held` roles reach a permission through these links and this grant."""
        rules = [[ROLE_PREFIX + grant[0], _HERE, grant[1]]]
        with _LOCK:
            manager = self._roles.get_role_manager()
            manager.clear()
            for role in held:
                manager.add_link(_MEMBER, ROLE_PREFIX + role, _HERE)
            for role, included in links:
                manager.add_link(ROLE_PREFIX + role, ROLE_PREFIX + included, _HERE)
            return self._roles.judge(rules, _MEMBER, _HERE, permission)

    def _covers(
        self, kind: str, family: str, pattern: str, granted: Access, value: str, access: Access
    ) -> bool:
        """Asks whether one grant gives `access` to a canonical value."""
        with _LOCK:
            if kind == ADDRESS:
                rule = [_MEMBER, _HERE, pattern, granted]
                return self._addresses.judge([rule], _MEMBER, _HERE, value, access)
            rule = [_MEMBER, _HERE, kind, pattern, granted]
            return self._objects.judge([rule], _MEMBER, _HERE, kind, family, value, access)
