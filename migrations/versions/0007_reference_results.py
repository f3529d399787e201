"""Keep what a reference found in each slice, and which live processes a verdict relies on."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_KEY = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "slice_results",
        sa.Column("run_pk", _KEY, sa.ForeignKey("runs.pk", ondelete="CASCADE"), primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("verdict", sa.Text, primary_key=True),
        sa.Column("result", sa.Text, nullable=False),
    )
    op.add_column("comparisons", sa.Column("running", sa.Text))


def downgrade() -> None:
    op.drop_column("comparisons", "running")
    op.drop_table("slice_results")
