"""The ledger's tables. A change here needs a migration. Times are seconds since 1970."""

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    true,
)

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
    Index("studies_by_state", "state", "last_arrival"),
    Index("studies_by_age", "holds_images", "last_arrival"),
)

# The processes that are running, and those that died without a word.
processes = Table(
    "processes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("host", Text, nullable=False),
    Column("roles", Text, nullable=False),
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
    Column("file", Text, nullable=False),
    Column("caller", Text, nullable=False),
    Column("time", Double, nullable=False),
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
    Column("model", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("calibration", Text, nullable=False),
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
    Column("destination", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),  # pending, refused, sent, superseded or expired (sent, then deleted)
    Column("attempts", Integer, nullable=False),
    Column("next_try", Double, nullable=False),
    Column("reason", Text, nullable=False),  # why the last attempt failed
    Column("sent", Double),
    Index("deliveries_by_state", "state", "destination", "id"),
)
