"""Slows down the reading of an upstream that keeps sending things that answer no request."""

from time import monotonic

_PER_SECOND = 2000  # messages, for all such upstreams together
_PER_TURN = 100
_BYTES_PER_MESSAGE = 5000  # a longer message counts as several


class Pace:
    """Counts what one connection has read since its last answer. Those that flood take turns."""

    _next_turn = 0.0  # shared, since many people's upstreams may flood at once

    def __init__(self) -> None:
        self._count = 0.0
        self._turn_began = 0.0
        self._paused_until = 0.0

    @property
    def is_flooding(self) -> bool:
        """Whether an answer would have to wait behind other messages."""
        return monotonic() < self._paused_until + 1

    def count(self, messages: float, size: int) -> None:
        self._count += messages + size / _BYTES_PER_MESSAGE

    def note_answer(self) -> None:
        self._count = self._turn_began = 0.0

    def pause(self) -> float:
        """Returns the seconds to wait before reading on, which are usually none."""
        if self._count < _PER_TURN:
            return 0
        now, worth, self._count = monotonic(), self._count / _PER_SECOND, 0
        if now - self._turn_began > worth:
            self._turn_began = now
        else:
            Pace._next_turn = max(now, Pace._next_turn) + worth
            self._turn_began = self._paused_until = Pace._next_turn
        return self._turn_began - now
