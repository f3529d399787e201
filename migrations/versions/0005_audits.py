"""Keep what audits find, and which parts of a run a reference has checked."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_KEY = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _run() -> sa.Column:
    return sa.Column("run_pk", _KEY, sa.ForeignKey("runs.pk", ondelete="CASCADE"), primary_key=True)


def upgrade() -> None:
    op.create_table(
        "audit_findings",
        _run(),
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("found_at", sa.Double, nullable=False),
        sa.Column("finding", sa.Text, nullable=False),
    )
    op.create_table(
        "audit_slices",
        _run(),
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("stop", sa.BigInteger, nullable=False),
        sa.Column("claimed_at", sa.Double, nullable=False),
        sa.Column("lease_until", sa.Double),
    )


def downgrade() -> None:
    op.drop_table("audit_slices")
    op.drop_table("audit_findings")
