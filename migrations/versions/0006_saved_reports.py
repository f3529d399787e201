"""Keep the reports that clients make, such as those of `check` and `audit --reference`."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_KEY = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "saved_reports",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("run_pk", _KEY, sa.ForeignKey("runs.pk", ondelete="CASCADE"), nullable=False),
        sa.Column("setup", sa.Text),
        sa.Column("request", sa.Text, nullable=False),
        sa.Column("verdict", sa.Text, nullable=False),
        sa.Column("made_at", sa.Double, nullable=False),
        sa.Column("candidate_frames", sa.BigInteger, nullable=False),
        sa.Column("headline", sa.Text, nullable=False),
        sa.Column("report", sa.LargeBinary, nullable=False),
    )
    op.create_index("saved_reports_by_run", "saved_reports", ["run_pk"])


def downgrade() -> None:
    op.drop_table("saved_reports")
