"""The ledger's tables. A change here needs a migration. Times are seconds since 1970."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Connection,
    Double,
    Engine,
    Executable,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
    true,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.types import TypeEngine

DAY = 86_400
LARGEST_NUMBER = 2**31 - 1  # of a row
UNFINISHED = ("waiting", "queued")  # states of a study
UNSENT = ("pending", "refused")  # states of a delivery

_Kind = TypeVar("_Kind")


def read_rows(source: Engine | Connection, kind: Callable[..., _Kind], query: Executable) -> list[_Kind]:
    """A query's rows, as records whose fields are named like its columns."""
    if isinstance(source, Connection):
        return [kind(**row) for row in source.execute(query).mappings()]
    with source.connect() as connection:
        return read_rows(connection, kind, query)


def read_values(engine: Engine, query: Executable) -> list[Any]:
    """The first column of a query's rows."""
    with engine.connect() as connection:
        return list(connection.scalars(query))


def insert_into(engine: Engine, table: Table) -> sqlite.Insert | postgresql.Insert:
    """One that has `on_conflict_do_update`."""
    return sqlite.insert(table) if engine.name == "sqlite" else postgresql.insert(table)


def _required(kind: type[TypeEngine[Any]], *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


metadata = MetaData()

studies = Table(
    "studies",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("uid", Text, nullable=False, unique=True),
    Column("revision", Integer, nullable=False),  # raised by every arrival
    Column("state", Text, nullable=False),  # waiting, queued or done
    Column("last_arrival", Double, nullable=False),
    Column("accession", Text, nullable=False, server_default="", index=True),
    Column("holds_images", Boolean, nullable=False, server_default=true()),  # until retention deletes them
    Column("drawn", Boolean, nullable=False, server_default=false()),  # for labelling, when its first image came
    Column("dismissed", Double),  # when someone gave up on a study that failed; null again once more of it comes
    Index("studies_by_state", "state", "last_arrival"),
    Index("studies_by_age", "holds_images", "last_arrival"),
)

# Whose a study is, until retention deletes its images. JSON, which holds any script whatever the database's encoding.
patients = Table(
    "patients",
    metadata,
    Column("study", ForeignKey("studies.id"), primary_key=True),
    Column("patient", JSON, nullable=False),
)

# A study's name, id and accession number as a search compares them. Kept narrow, since a search may read all of it.
search_texts = Table(
    "search_texts",
    metadata,
    Column("study", ForeignKey("studies.id"), primary_key=True),
    Column("text", LargeBinary, nullable=False),
)

# Studies whose patient is yet to be read from their files.
patients_to_read = Table("patients_to_read", metadata, Column("study", ForeignKey("studies.id"), primary_key=True))

# What users searched for in the last hours, so that an address can name a search without holding it.
searches = Table(
    "searches",
    metadata,
    Column("key", Text, primary_key=True),
    Column("login", Text, nullable=False),
    Column("sought", JSON, nullable=False),
    Column("time", Double, nullable=False),
)

# The processes that are running, and those that died without a word.
processes = Table(
    "processes",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(Text, "host", "roles"),
    Column("heartbeat", Double, nullable=False),
)

# Work that one process at a time does, and which process that is.
duties = Table("duties", metadata, Column("name", Text, primary_key=True), Column("holder", Text, nullable=False))

# Ties the ledger to its storage folder.
storage = Table("storage", metadata, Column("id", Text, primary_key=True), Column("claimed", Boolean, nullable=False))

arrivals = Table(
    "arrivals",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("study", ForeignKey("studies.id"), nullable=False, index=True),
    Column("uid", Text, nullable=False, index=True),
    Column("state", Text, nullable=False, server_default="kept"),  # kept, deleted or moved (to another study)
    *_required(Text, "file", "caller"),
    Column("time", Double, nullable=False),
)

# A study that an association is sending, or was sending when it was cut off.
holds = Table(
    "holds",
    metadata,
    Column("study_uid", Text, primary_key=True),
    Column("series", Text, primary_key=True),  # of slices; empty for objects that stand alone
    Column("association", Text, primary_key=True),
    Column("process", Text, nullable=False),  # the listener; a hold that outlives it counts as cut
    Column("cut", Boolean, nullable=False),
    Column("continued", Boolean, nullable=False),  # another association has brought more of the series since
)

# Objects that a sender began, and that were not stored.
missing = Table(
    "missing",
    metadata,
    Column("uid", Text, primary_key=True),
    Column("series", Text, primary_key=True),  # empty if its header did not tell
    Column("study_uid", Text, primary_key=True, index=True),
)

# What came of showing one revision of a study to one model.
runs = Table(
    "runs",
    metadata,
    Column("study", ForeignKey("studies.id"), primary_key=True),
    Column("revision", Integer, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("state", Text, nullable=False),  # running, reported, unchanged, skipped, withdrawn, failed, overtaken
    Column("tries", Integer, nullable=False),
    Column("reason", Text, nullable=False),
    Index("runs_by_state", "state", "study", "revision"),
)

reports = Table(
    "reports",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("study", ForeignKey("studies.id"), nullable=False),
    Column("revision", Integer, nullable=False),
    *_required(Text, "model", "fingerprint", "calibration"),
    Column("digest", Text, nullable=False),  # equal for two reports that say the same
    Column("record", JSON, nullable=False),
    Column("files", JSON, nullable=False),  # by kind
    Column("draft", JSON(none_as_null=True)),  # the gate's id, the whole draft and its release; never sent
    Column("time", Double, nullable=False),
    UniqueConstraint("study", "model", "revision", name="one_report_per_revision"),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("report", ForeignKey("reports.id"), nullable=False, index=True),
    *_required(Text, "destination", "kind"),  # the kind is a key of the report's files, such as sr or seg-2
    Column("state", Text, nullable=False),  # pending, refused, sent, superseded or expired (sent, then deleted)
    Column("attempts", Integer, nullable=False),
    Column("next_try", Double, nullable=False),
    Column("reason", Text, nullable=False),  # why the last attempt failed
    Column("sent", Double),
    Index("deliveries_by_state", "state", "destination", "id"),
)

# Who did what. The node itself is the user "node".
actions = Table(
    "actions",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("time", Double, nullable=False),
    *_required(Text, "user", "action"),
    Column("study", ForeignKey("studies.id"), index=True),
    Column("details", JSON, nullable=False),
)

# One model with one set of weights. Whoever changes its cases, calibrations or alarms locks this row first.
monitors = Table(
    "monitors",
    metadata,
    Column("id", Integer, primary_key=True),
    *_required(Text, "model", "fingerprint"),
    Column("classes", JSON, nullable=False),  # in the order of the logits
    Column("salt", Text, nullable=False),  # of the patient keys
    Column("configured", Text, nullable=False),  # the node file's calibration
    Column("calibration", Text, nullable=False),  # the one in use
    Column("judged_by", Text, nullable=False),  # what its gate needs: label, reference or aligned; empty without one
    Column("queue_after", Integer, nullable=False),  # no case up to this one waits for a label
    Column("turns", Integer, nullable=False),  # how many cases have come to count
    *_required(Double, "delta", "started"),
    UniqueConstraint("model", "fingerprint", name="one_monitor_per_weights"),
)

calibrations = Table(
    "calibrations",
    metadata,
    Column("monitor", ForeignKey("monitors.id"), primary_key=True),
    Column("id", Text, primary_key=True),
    Column("origin", Text, nullable=False),  # node file or ledger
    Column("content", Text, nullable=False),
    Column("gate", Text),
    Column("no_gate", Text, nullable=False),  # why it has none
    Column("comparison", JSON(none_as_null=True)),
    Column("replaced", Text),  # the way back
    Column("after_case", Integer, nullable=False),  # the newest case when it was made
    Column("after_alarm", Integer, nullable=False),  # the newest alarm then; later ones stand
    Column("last_case", Integer, nullable=False),  # how far its martingales have read
    Column("last_turn", Integer, nullable=False),
    Column("time", Double, nullable=False),
)

# An image, series or set of views, as one model scored it.
cases = Table(
    "cases",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("monitor", ForeignKey("monitors.id"), nullable=False),
    Column("study", ForeignKey("studies.id"), nullable=False),
    Column("uid", Text, nullable=False, index=True),
    Column("series", Text, nullable=False, index=True),
    Column("patient", Text, nullable=False),  # a keyed hash
    Column("person", Text),  # a hash of name, birth date and sex, which tells apart people who share an id
    Column("logits", LargeBinary),  # little-endian doubles, or a segmentation's evidence; null if not scored
    Column("outlier_score", Double),
    Column("attributes", JSON, nullable=False),
    *_required(Text, "group", "calibration"),
    Column("decision", JSON, nullable=False),
    Column("draft", JSON(none_as_null=True)),
    Column("time", Double, nullable=False),
    Column("standing", Boolean, nullable=False),  # until it leaves its study, or the report is withdrawn
    Column("first", Boolean, nullable=False),  # the one case that stands for its patient
    Column("sample", Text, nullable=False),  # drawn, complete or empty
    Column("label", JSON(none_as_null=True)),  # the true classes, one number as text, or a reduced mask
    Column("answers", JSON(none_as_null=True)),  # by finding, whether the case has it; they overrule the label
    Column("first_study", Boolean),  # as `visits` has it now, which may differ from what it was decided as
    Column("reference", Text),
    Column("aligned", Boolean),
    Column("wanted", Boolean, nullable=False),  # drawn, and lacks its label or what the gate needs
    Column("turn", Integer),  # its place among the labelled cases that count; 0 while it is drawn and waits for one
    UniqueConstraint("study", "monitor", "uid", name="one_case_per_study"),
    Index("cases_in_order", "monitor", "id"),
    Index("cases_by_time", "monitor", "time"),
    Index("cases_by_patient", "patient", "first"),
    Index("cases_wanted", "monitor", "wanted", "id"),
    Index("cases_by_turn", "monitor", "turn", "id"),
)

# The key of a model's `visits`.
histories = Table("histories", metadata, Column("model", Text, primary_key=True), Column("salt", Text, nullable=False))

# A study that had an image for a model, in its patient's history.
visits = Table(
    "visits",
    metadata,
    Column("study", ForeignKey("studies.id"), primary_key=True),
    Column("model", Text, primary_key=True),
    Column("patient", Text, nullable=False, index=True),  # a keyed hash; empty without an id of their own
    Column("person", Text),  # as in `cases`; null for a study of version 1, whose time is that of its scoring
    Column("time", Text, nullable=False),  # of the study: as much of YYYYMMDDHHMMSS as is known
    Column("first_study", Boolean),
)

# Sums over each group's cases and over all, so that no page walks them. `monitoring.rates.Tally` names the keys.
tallies = Table(
    "tallies",
    metadata,
    Column("monitor", ForeignKey("monitors.id"), primary_key=True),
    Column("day", Integer, primary_key=True),  # since 1970, in UTC
    Column("group", Text, primary_key=True),
    Column("counts", JSON, nullable=False),
)

martingales = Table(
    "martingales",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("monitor", ForeignKey("monitors.id"), nullable=False),
    *_required(Text, "calibration", "group"),
    Column("kind", Text, nullable=False),  # scores, labels or prevalence, whose `group` is a finding
    Column("cases", Integer, nullable=False),
    Column("log_value", Double, nullable=False),
    Column("log_level", Double, nullable=False),  # at which it alarms
    UniqueConstraint("monitor", "calibration", "group", "kind", name="one_martingale_per_kind"),
)

steps = Table(
    "steps",
    metadata,
    Column("martingale", ForeignKey("martingales.id"), primary_key=True),
    Column("number", Integer, primary_key=True),
    *_required(Double, "score", "log_value"),
    Column("time", Double, nullable=False),  # of its case
    Column("attributes", JSON(none_as_null=True)),  # for prevalence, the case's group, within which it is ranked
)

alarms = Table(
    "alarms",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("monitor", ForeignKey("monitors.id"), nullable=False, index=True),
    *_required(Text, "calibration", "group"),
    Column("attributes", JSON, nullable=False),  # the group, by attribute
    Column("kind", Text, nullable=False),
    Column("cases", Integer, nullable=False),  # that the martingale had seen
    Column("last_case", Integer, nullable=False),  # the newest that it may depend on
    Column("time", Double, nullable=False),
)

# Each model's current report on each study.
worklist = Table(
    "worklist",
    metadata,
    Column("study", ForeignKey("studies.id"), primary_key=True),
    Column("model", Text, primary_key=True),
    Column("report", ForeignKey("reports.id"), nullable=False),
    Column("time", Double, nullable=False, index=True),
    Column("triage", Text, nullable=False),  # the list that it is in
    Column("awaits", Text, nullable=False),  # from a reviewer: draft, label or nothing
    Column("signed", Integer),  # the last signed report, even if the model has replaced it; null after a rejection
    Column("urgency", Text),  # of that one, if its reader was asked: critical, other or none
    Column("read_by", Text),  # who marked this report's flag as read
    Index("worklist_by_triage", "triage", "report"),
    Index("worklist_by_arrival", "triage", "study"),
    Index("worklist_by_review", "awaits", "report"),
)

sessions = Table(
    "sessions",
    metadata,
    Column("token", Text, primary_key=True),  # a hash of the cookie
    Column("login", Text, nullable=False),
    Column("password", Text, nullable=False),  # a hash of its hash, so that a new one ends the session
    *_required(Double, "began", "seen"),
)

login_attempts = Table(
    "login_attempts",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("login", Text, nullable=False),  # a hash
    Column("address", Text, nullable=False),
    Column("time", Double, nullable=False),
)
