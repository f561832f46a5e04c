"""Patients and the search for them, and what readers have signed or read.

No file is opened here. The running node reads the patients of the studies that it had.
"""

from alembic import op
from sqlalchemy import JSON, Column, Double, ForeignKey, Integer, LargeBinary, Text

revision = "3"
down_revision = "2"

# As text, since PostgreSQL can't look into JSON that has a character which the database's encoding lacks.
_IS_SIGNED = """(one.digest LIKE '% verified'
    OR one.digest = 'recovered' AND CAST(one.record AS TEXT) LIKE '%"verification": {%')"""
_SIGNATURES = f"""
UPDATE worklist SET signed = (
    SELECT MAX(one.id) FROM reports AS one
    WHERE one.study = worklist.study AND one.model = worklist.model AND {_IS_SIGNED} AND NOT EXISTS (
        SELECT 1 FROM reports AS later WHERE later.study = one.study AND later.model = one.model AND later.id > one.id
        AND CAST(later.draft AS TEXT) LIKE '%"action": "rejected"%'
    )
) WHERE study IN (SELECT one.study FROM reports AS one WHERE {_IS_SIGNED})"""
# Nobody was asked how urgent these texts are, so none counts as normal.
_PLACES = """
UPDATE worklist SET triage = 'verified'
WHERE signed IS NOT NULL AND triage <> 'missed' AND (signed = report OR triage <> 'ruled_in')"""


def upgrade() -> None:
    def study() -> Column[int]:
        return Column("study", Integer, ForeignKey("studies.id"), primary_key=True)

    op.create_table("patients", study(), Column("patient", JSON, nullable=False))
    op.create_table("search_texts", study(), Column("text", LargeBinary, nullable=False))
    op.create_table("patients_to_read", study())
    op.create_table(
        "searches",
        Column("key", Text, primary_key=True),
        Column("login", Text, nullable=False),
        Column("sought", JSON, nullable=False),
        Column("time", Double, nullable=False),
    )
    op.add_column("worklist", Column("signed", Integer))
    op.add_column("worklist", Column("urgency", Text))
    op.add_column("worklist", Column("read_by", Text))
    op.execute("INSERT INTO patients_to_read SELECT id FROM studies")
    op.execute(_SIGNATURES)
    op.execute(_PLACES)
    op.create_index("worklist_by_arrival", "worklist", ["triage", "study"])
