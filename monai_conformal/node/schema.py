"""The ledger's tables. A change here needs a migration. Times are seconds since 1970."""

from sqlalchemy import JSON, Column, Double, ForeignKey, Index, Integer, MetaData, Table, Text, UniqueConstraint

metadata = MetaData()

studies = Table(
    "studies",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("uid", Text, nullable=False, unique=True),
    Column("revision", Integer, nullable=False),  # raised by every arrival
    Column("state", Text, nullable=False),  # waiting, queued or done
    Column("last_arrival", Double, nullable=False),
    Index("studies_by_state", "state", "last_arrival"),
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

arrivals = Table(
    "arrivals",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("study", ForeignKey("studies.id"), nullable=False, index=True),
    Column("uid", Text, nullable=False),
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
    Column("state", Text, nullable=False),  # running, reported, unchanged, skipped, failed or overtaken
    Column("tries", Integer, nullable=False),
    Column("reason", Text, nullable=False),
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
    Column("state", Text, nullable=False),  # pending, refused (and tried again), sent or superseded
    Column("attempts", Integer, nullable=False),
    Column("next_try", Double, nullable=False),
    Column("reason", Text, nullable=False),  # why the last attempt failed
    Column("sent", Double),
    Index("deliveries_by_state", "state", "destination", "id"),
)
