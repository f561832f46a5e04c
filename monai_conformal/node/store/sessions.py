"""Logins and their limits. They are in the ledger, so that every process knows them."""

import hashlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import Engine, func, select

from monai_conformal.node.store.actions import log_action
from monai_conformal.node.store.schema import login_attempts, sessions

LONGEST_SESSION = 12 * 3600
GUESSING_SECONDS = 15 * 60
# Failures in that time. The first is low, and yet nobody at one address can lock a user out at another.
_MOST_FAILURES = {("login", "address"): 5, ("login",): 25, ("address",): 50}
_SECONDS_BETWEEN_TOUCHES = 20


class TooManyAttemptsError(Exception):
    pass


@dataclass(frozen=True)
class Sessions:
    engine: Engine
    idle_seconds: float

    def log_in(self, login: str, address: str, authenticate: Callable[[str], str | None]) -> str | None:
        """The new session's token, or None. `authenticate` gives a login's password hash if the password was right."""
        login, now = login.strip().lower(), time.time()
        attempt = {"login": _digest(login), "address": address[:64]}  # people type passwords into the wrong field
        self._count(attempt, now)
        if not (password := authenticate(login)):
            return None
        token = secrets.token_urlsafe(32)
        row = {"token": _digest(token), "login": login, "password": _digest(password), "began": now, "seen": now}
        with self.engine.begin() as connection:
            connection.execute(login_attempts.delete().filter_by(**attempt))
            connection.execute(sessions.delete().where(sessions.c.began < now - LONGEST_SESSION))
            connection.execute(sessions.insert(), row)
            log_action(connection, login, "logged in", address=attempt["address"])
        return token

    def login_of(self, token: str, password_of: Callable[[str], str | None], is_activity: bool = True) -> str | None:
        """None once the session has expired, or its user is gone or has another password."""
        this, now = sessions.c.token == _digest(token), time.time()
        alive = (sessions.c.began > now - LONGEST_SESSION) & (sessions.c.seen > now - self.idle_seconds)
        with self.engine.connect() as connection:
            row = connection.execute(select(sessions).where(this, alive)).first()
        if not (row and (password := password_of(row.login)) and _digest(password) == row.password):
            return None
        if is_activity and row.seen < now - _SECONDS_BETWEEN_TOUCHES:
            with self.engine.begin() as connection:
                connection.execute(sessions.update().where(this).values(seen=now))
        return str(row.login)

    def log_out(self, token: str, login: str) -> None:
        with self.engine.begin() as connection:
            connection.execute(sessions.delete().where(sessions.c.token == _digest(token)))
            log_action(connection, login, "logged out")

    def _count(self, attempt: dict[str, str], now: float) -> None:
        """Committed before it is counted and tried, so that parallel guesses count too."""
        if not self._is_past_limit(attempt, now, own=0):  # a flood causes no writes
            with self.engine.begin() as connection:
                connection.execute(login_attempts.delete().where(login_attempts.c.time < now - GUESSING_SECONDS))
                connection.execute(login_attempts.insert(), attempt | {"time": now})
            if not self._is_past_limit(attempt, now, own=1):
                return
        raise TooManyAttemptsError

    def _is_past_limit(self, attempt: dict[str, str], now: float, own: int) -> bool:
        recent = select(func.count()).where(login_attempts.c.time >= now - GUESSING_SECONDS)
        with self.engine.connect() as connection:
            return any(
                connection.execute(recent.where(*(login_attempts.c[key] == attempt[key] for key in keys))).scalar_one()
                >= most + own
                for keys, most in _MOST_FAILURES.items()
            )


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
