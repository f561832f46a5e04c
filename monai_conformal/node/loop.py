"""A background thread that sleeps until it has work."""

import logging
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Self

log = logging.getLogger(__name__)

_PAUSE_AFTER_ERROR = 5


def described(error: BaseException) -> str:
    """An unforeseen error by its kind and place. Its text is left out, since it may quote a patient's data."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    places = [f" in {Path(at.filename).name}, line {at.lineno}" for at in traceback.extract_tb(error.__traceback__)]
    return type(error).__name__ + "".join(places[-1:])


class Loop:
    """Calls `work` at the start, when woken, and after the seconds that it returned. It outlives errors."""

    def __init__(self, name: str, work: Callable[[], float | None]) -> None:
        self._work = work
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def wake(self) -> None:
        self._woken.set()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self.wake()
        self._thread.join(timeout=3)

    def _run(self) -> None:
        while not self._stopping:
            try:
                pause = self._work()
            except Exception as error:
                log.error("%s failed and will be tried again: %s", self._thread.name, described(error))
                pause = _PAUSE_AFTER_ERROR
            self._woken.wait(pause)
            self._woken.clear()
