"""An embedded engine in the shape of `Server`, so that one test can run on either transport."""

import io
import logging

from rolegate.embedded import AsyncEngine, Engine
from tests.support.rpc import call
from tests.support.services import health


class Embedded:
    def __init__(self, policies, database, rules="files"):
        self.policies, self.database = policies, database
        self.url = database if rules == "database" else None  # where the rules are
        self._settings = {"database": database, "rules": rules, "timeout": 20}
        self._engine = Engine(policies, **self._settings)

    def client(self, token=None):
        return self._engine

    def async_client(self, token=None, stream=True):
        return AsyncEngine(self.policies, **self._settings)

    def log(self):
        return self._log.stream.getvalue()

    def __enter__(self):
        self._log = logging.StreamHandler(io.StringIO())
        logging.getLogger("rolegate.embedded").addHandler(self._log)
        return self

    def __exit__(self, *_):
        logging.getLogger("rolegate.embedded").removeHandler(self._log)
        self._engine.close()


def serving(service):
    """By the health service or, where there is none, by the status."""
    if isinstance(service, Embedded):
        return not call(service.client(), "GetStatus").outage
    return {"SERVING": True, "NOT_SERVING": False}[health(service)]
