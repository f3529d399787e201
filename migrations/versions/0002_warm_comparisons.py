"""Mark the comparisons that some worker holds in memory."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column(
        "comparisons", sa.Column("warm", sa.Boolean, nullable=False, server_default=sa.false())
    )


def downgrade() -> None:
    with op.batch_alter_table("comparisons", table_kwargs={"sqlite_autoincrement": True}) as table:
        table.drop_column("warm")
