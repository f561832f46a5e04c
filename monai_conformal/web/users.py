"""The users file: who may log in, with a hash of each password."""

import hashlib
import hmac
import os
import secrets
import threading
import unicodedata
from pathlib import Path
from typing import Annotated, Literal, Self

import yaml
from pydantic import AfterValidator, Field, model_validator

from monai_conformal.errors import InputError
from monai_conformal.files import replacing
from monai_conformal.reports import values as valid
from monai_conformal.settings import AnyCase, OneOrMore, Settings, read_yaml, validated

Role = Literal["reviewer", "admin"]

SHORTEST_PASSWORD, LONGEST_PASSWORD = 12, 200
_NOBODY = f"scrypt${'0' * 32}${'0' * 64}"
_AT_ONCE = threading.Semaphore(2)  # a flood of logins must leave memory and cores for scoring


def _checked_name(name: str) -> str:
    if valid.person_name(name) != name or not name.strip("^= "):
        raise ValueError("write it like Doe^Jane^^Dr (family, given, middle, title), in at most 64 characters")
    return name


def _checked_organization(name: str) -> str:
    if not name or valid.identifier(name) != name:
        raise ValueError("give 1 to 64 characters without a backslash")
    return name


class User(Settings):
    """Every user can view. A reviewer labels and signs, and an admin recalibrates."""

    login: Annotated[str, Field(pattern=r"^[\w.@-]{1,64}$"), AfterValidator(str.lower)]
    password: Annotated[str, Field(repr=False)]
    roles: Annotated[tuple[Annotated[Role, AnyCase], ...], OneOrMore] = ()
    name: Annotated[str, AfterValidator(_checked_name)] | None = None
    organization: Annotated[str, AfterValidator(_checked_organization)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        kind, *parts = self.password.split("$")
        if kind != "scrypt" or [len(part) for part in parts] != [32, 64] or not self.password.isascii():
            raise ValueError("password is not a hash. Set it with monai-conformal user add")
        if "reviewer" in self.roles and not (self.name and self.organization):
            raise ValueError("a reviewer signs reports, and needs a name and an organization")
        return self


class _UsersFile(Settings):
    users: tuple[User, ...] = ()

    @model_validator(mode="after")
    def _check_repeats(self) -> Self:
        if len({user.login for user in self.users}) < len(self.users):
            raise ValueError("two users have the same login. Remove one of them")
        return self


class Users:
    """Follows the file, so that a change needs no restart."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read: tuple[object, dict[str, User]] = (None, {})
        if not (path.exists() and self._all()):
            raise InputError(f"{path} names no user. Add one: monai-conformal user add LOGIN --users {path}")

    def get(self, login: str) -> User | None:
        return self._all().get(login)

    def hash_of(self, login: str) -> str | None:
        return user.password if (user := self.get(login)) else None

    def authenticate(self, login: str, password: str) -> str | None:
        """The password's hash, if it is the user's. It takes as long for an unknown login."""
        known = self.hash_of(login) or _NOBODY
        return known if hmac.compare_digest(_hashed(password, known.split("$")[1]), known) else None

    def _all(self) -> dict[str, User]:
        status = self._path.stat()
        if (version := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._read[0]:
            self._read = version, _read(self._path)
        return self._read[1]


def add_user(path: Path, password: str, **fields: object) -> User:
    """For a login that is there, what is not given stays."""
    if not SHORTEST_PASSWORD <= len(password) <= LONGEST_PASSWORD:
        raise InputError(f"A password must have {SHORTEST_PASSWORD} to {LONGEST_PASSWORD} characters.")
    users = _read(path) if path.exists() else {}
    known = users.get(str(fields["login"]).strip().lower())
    given = {key: value for key, value in fields.items() if value is not None}
    given["password"] = _hashed(password, secrets.token_hex(16))
    user = validated((known.model_dump() if known else {}) | given, User, "The user")
    _write(path, users | {user.login: user})
    return user


def remove_user(path: Path, login: str) -> None:
    users = _read(path)
    if not users.pop(login.strip().lower(), None):
        raise InputError(f"{path} has no user {login!r}.")
    _write(path, users)


def _read(path: Path) -> dict[str, User]:
    return {user.login: user for user in read_yaml(path, _UsersFile).users}


def _write(path: Path, users: dict[str, User]) -> None:
    entries = [user.model_dump(mode="json", exclude_none=True) for user in users.values()]
    with replacing(path) as scratch:
        scratch.touch(0o600)
        if path.exists():  # the node may run as somebody else
            scratch.chmod(path.stat().st_mode)
            os.chown(scratch, path.stat().st_uid, path.stat().st_gid)
        scratch.write_text(yaml.safe_dump({"users": entries}, allow_unicode=True, sort_keys=False), encoding="utf-8")


def _hashed(password: str, salt: str) -> str:
    typed = unicodedata.normalize("NFKC", password).encode(errors="replace")
    with _AT_ONCE:
        key = hashlib.scrypt(typed, salt=salt.encode(), n=2**15, r=8, p=3, maxmem=2**26, dklen=32)
    return f"scrypt${salt}${key.hex()}"
