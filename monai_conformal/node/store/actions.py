"""Who did what, and when."""

import time
from typing import Literal, NotRequired, TypedDict

from pydantic import JsonValue
from sqlalchemy import Connection, Engine, select

from monai_conformal.errors import InputError
from monai_conformal.node.store.schema import LARGEST_NUMBER, actions, read_rows

NODE = "node"


Urgency = Literal["critical", "other", "none"]  # the finding that a signed text reports, according to its reader


class ReviewRecord(TypedDict):
    action: str  # approved, edited, written (without a draft) or rejected
    user: str
    findings_kept: bool
    urgency: NotRequired[Urgency]  # a rejection has none, nor has an older signature
    drafter: NotRequired[dict[str, str]]
    images: dict[str, str]  # a hash of each file that the reviewer saw


class StaleError(InputError):
    def __init__(self, change: str = "an image has arrived or somebody else has acted on this study") -> None:
        super().__init__(
            f"Nothing was recorded: since you opened the page, {change}. Compare the current state with what you "
            "entered, which is still in the form."
        )


class Action(TypedDict):
    id: int
    time: float
    user: str
    action: str
    study: int | None
    details: dict[str, JsonValue]


def log_action(connection: Connection, user: str, action: str, study: int | None = None, /, **details: object) -> None:
    """In the transaction of the change itself, so that neither is kept without the other."""
    row = {"time": time.time(), "user": user, "action": action, "study": study, "details": details}
    connection.execute(actions.insert(), row)


def was_recorded(engine: Engine, study: int, user: str, submission: str) -> bool:
    """Whether this very form of the user's has gone through already."""
    own = (one for one in recent_actions(engine, study) if one["user"] == user)
    return any(one["details"].get("submission") == submission for one in own)


def recent_actions(
    engine: Engine, study: int | None = None, most: int = 100, before: int = LARGEST_NUMBER
) -> list[Action]:
    """Newest first: all of them, or one study's."""
    query = select(actions).where(actions.c.id < before).order_by(actions.c.id.desc()).limit(most)
    return read_rows(engine, Action, query if study is None else query.where(actions.c.study == study))
