"""Follows `gateway.toml`, its secrets and its lock, and keeps the last good ones in force."""

from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic

import structlog

from rolegate.gateway.connection import read_secret_key
from rolegate.gateway.lock_file import read_lock
from rolegate.gateway.settings import Settings
from rolegate.gateway.settings_file import read_settings
from rolegate.mcp.proxy.lock import ServerLock
from rolegate.model.errors import Error
from rolegate.store.files.source import signature_of

# A change to any other key needs a restart.
_RELOADED = {"servers", "sign_in", "allow_origins", "metrics_token", "secret_files", "secrets"}
# Seconds for which files must stay unchanged, since a save that is half done may be valid.
_STILL, _STILL_IF_CUT_SHORT = 0.4, 5.0

log = structlog.get_logger()


class GatewayFiles:
    """The `settings` and `locks` in force. The constructor raises Error if either is invalid."""

    def __init__(self, file: Path, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._text = _content(file) or b""
        self.settings = read_settings(file)
        self.locks: dict[str, ServerLock] | None = read_lock(self.settings.lock_file)
        self.secret_key = read_secret_key(self.settings)
        self.problems: dict[str, str] = {}  # why "settings" or "lock" is not in force as it stands
        self._secret_files = self.settings.secret_files
        self._seen: Sequence[object] = []
        self._due: float | None = None

    def follow(self, *, at_once: bool = False) -> bool:
        """Reads the files if they have changed and are still. Returns whether that changed any."""
        settings, before = self.settings, (self.settings, self.locks)
        watched = settings.lock_file, settings.env_file, settings.key_file, *self._secret_files
        text = _content(settings.file) or b""
        if (seen := [text, *signature_of(watched)]) != self._seen:
            cut_short = text != self._text and self._text.startswith(text)
            self._seen = seen
            self._due = self._clock() + (_STILL_IF_CUT_SHORT if cut_short else _STILL)
        if at_once or (self._due is not None and self._clock() >= self._due):
            self._due = None
            self._read_lock()
            self._read_settings(text)
        elif self._due is None and "settings" in self.problems:
            self._read_settings(text)  # it may name a secret's file that is yet to be written
        return before != (self.settings, self.locks)

    def _read_lock(self) -> None:
        file = self.settings.lock_file
        try:
            if (locks := read_lock(file)) is None and self.locks is not None:
                raise Error(f"{file} is gone; restore it, or run `rolegate gateway lock`")
        except Error as error:
            self._note("lock", f"The last good lock stays in force: {error}")
        else:
            self.locks = locks
            self._note("lock", "")

    def _read_settings(self, text: bytes) -> None:
        old, name = self.settings, self.settings.file.name
        try:
            new = read_settings(old.file)
            if not (new.secret_key or new.key_file.exists()):  # reading it would make another
                raise Error(f"{new.key_file} is gone; restore it")
            secret_key = read_secret_key(new)
        except Error as error:
            self._note("settings", f"The last good settings stay in force: {error}")
            return
        self._text, self._secret_files = text, new.secret_files
        fixed = [key for key in Settings.model_fields if key not in {*_RELOADED, "secret_key"}]
        changed = [key for key in fixed if getattr(new, key) != getattr(old, key)]
        changed += ["secret_key"] * (secret_key != self.secret_key)
        problem = f"Restart the gateway to apply the change of {', '.join(changed)} in {name}."
        if "workspace" in changed:  # the rest, such as groups_claim, was meant for that workspace
            problem += " Until then, no other change to that file is applied."
        else:
            self.settings = old.model_copy(update={key: getattr(new, key) for key in _RELOADED})
        self._note("settings", problem if changed else "")

    def _note(self, part: str, problem: str) -> None:
        if problem == self.problems.get(part, ""):
            return
        if problem:
            log.error(f"{part} not applied", cause=problem)
        else:
            log.info(f"{part} valid again")
        # Another thread reads this, so it is replaced and not edited.
        self.problems = {key: why for key, why in (self.problems | {part: problem}).items() if why}


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None
