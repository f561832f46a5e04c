"""The first format of the ledger."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Index, Integer, Text, UniqueConstraint, true

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "studies",
        Column("id", Integer, primary_key=True),
        Column("uid", Text, nullable=False, unique=True),
        Column("revision", Integer, nullable=False),
        Column("state", Text, nullable=False),
        Column("last_arrival", Double, nullable=False),
        Column("accession", Text, nullable=False, server_default="", index=True),
        Column("holds_images", Boolean, nullable=False, server_default=true()),
        Index("studies_by_state", "state", "last_arrival"),
        Index("studies_by_age", "holds_images", "last_arrival"),
    )
    op.create_table(
        "processes",
        Column("id", Text, primary_key=True),
        Column("host", Text, nullable=False),
        Column("roles", Text, nullable=False),
        Column("heartbeat", Double, nullable=False),
    )
    op.create_table("duties", Column("name", Text, primary_key=True), Column("holder", Text, nullable=False))
    op.create_table("storage", Column("id", Text, primary_key=True), Column("claimed", Boolean, nullable=False))
    op.create_table(
        "arrivals",
        Column("id", Integer, primary_key=True),
        Column("study", Integer, ForeignKey("studies.id"), nullable=False, index=True),
        Column("uid", Text, nullable=False, index=True),
        Column("state", Text, nullable=False, server_default="kept"),
        Column("file", Text, nullable=False),
        Column("caller", Text, nullable=False),
        Column("time", Double, nullable=False),
    )
    op.create_table(
        "runs",
        Column("study", Integer, ForeignKey("studies.id"), primary_key=True),
        Column("revision", Integer, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("state", Text, nullable=False),
        Column("tries", Integer, nullable=False),
        Column("reason", Text, nullable=False),
        Index("runs_by_state", "state", "study", "revision"),
    )
    op.create_table(
        "reports",
        Column("id", Integer, primary_key=True),
        Column("study", Integer, ForeignKey("studies.id"), nullable=False),
        Column("revision", Integer, nullable=False),
        Column("model", Text, nullable=False),
        Column("fingerprint", Text, nullable=False),
        Column("calibration", Text, nullable=False),
        Column("digest", Text, nullable=False),
        Column("record", JSON, nullable=False),
        Column("files", JSON, nullable=False),
        Column("draft", JSON),
        Column("time", Double, nullable=False),
        UniqueConstraint("study", "model", "revision", name="one_report_per_revision"),
    )
    op.create_table(
        "deliveries",
        Column("id", Integer, primary_key=True),
        Column("report", Integer, ForeignKey("reports.id"), nullable=False, index=True),
        Column("destination", Text, nullable=False),
        Column("kind", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("next_try", Double, nullable=False),
        Column("reason", Text, nullable=False),
        Column("sent", Double),
        Index("deliveries_by_state", "state", "destination", "id"),
    )
