"""Keeps a flood of objects from crowding out the scoring that shares the listener's interpreter."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SHARE = 0.25  # of the time, for storing objects. Reading them from the network takes about half as much again
_LONGEST_DELAY = 1


class Throttle:
    """While `is_contended`, it delays answers so that storing takes a bounded share of the time.

    It goes by processor time, so a slow disk delays nobody further.
    """

    def __init__(self, is_contended: Callable[[], bool], quiet_seconds: float) -> None:
        self._is_contended = is_contended
        self._longest = min(_LONGEST_DELAY, quiet_seconds / 4)  # our own delay must not look like a study's end
        self._lock = threading.Lock()
        self._busy_until = time.monotonic()

    @contextmanager
    def storing(self) -> Iterator[None]:
        began, used = time.monotonic(), time.thread_time()
        yield
        if self._is_contended():
            with self._lock:
                now, due = time.monotonic(), (time.thread_time() - used) / _SHARE
                self._busy_until = min(max(began, self._busy_until) + due, now + self._longest)
                delay = self._busy_until - now
            time.sleep(max(0, delay))
