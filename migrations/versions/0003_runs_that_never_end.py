"""Index frames by arrival and time, so that a run can be read in part and trimmed."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_KEY = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _new_columns() -> dict[str, list[sa.Column]]:
    return {
        "runs": [
            sa.Column("trimmed", sa.BigInteger, nullable=False, server_default="0"),
            sa.Column("polled_at", sa.Double, nullable=False, server_default="0"),
            sa.Column("nonfinite", sa.Text),
        ],
        "comparisons": [
            sa.Column("since", sa.Double),
            sa.Column("until", sa.Double),
            sa.Column("stretch_start", sa.BigInteger, nullable=False, server_default="0"),
            sa.Column("earlier", sa.Text),
        ],
    }


def upgrade() -> None:
    for table, columns in _new_columns().items():
        for column in columns:
            op.add_column(table, column)
    op.create_table(
        "arrivals",
        sa.Column("run_pk", _KEY, primary_key=True),
        sa.Column("place", sa.BigInteger, primary_key=True),
        sa.Column("stream", sa.Text, nullable=False),
        sa.Column("seq", sa.Integer, nullable=False),
        sa.Column("arrived_at", sa.Double, nullable=False),
        sa.Column("first_at", sa.Double, nullable=False),
        sa.Column("last_at", sa.Double, nullable=False),
        sa.Column("first_step", sa.BigInteger),
        sa.Column("last_step", sa.BigInteger),
        sa.Column("describes", sa.Boolean, nullable=False),
        sa.Column("evidence", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("resumes_at", sa.BigInteger, nullable=False, server_default="0"),
        sa.ForeignKeyConstraint(
            ["run_pk", "stream", "seq"],
            ["frames.run_pk", "frames.stream", "frames.seq"],
            ondelete="CASCADE",
        ),
        sa.Index("arrivals_by_frame", "run_pk", "stream", "seq", unique=True),
        sa.Index("arrivals_by_time", "run_pk", "last_at"),
        sa.Index("arrivals_that_describe", "run_pk", "describes", "stream"),
        sa.Index("arrivals_in_evidence", "run_pk", "evidence"),
    )
    # Of a frame that is already stored, all that is known is that it lies within its run's life.
    op.execute(
        """
        INSERT INTO arrivals (run_pk, place, stream, seq, arrived_at, first_at, last_at, describes)
        SELECT run_pk,
               (row_number() OVER (PARTITION BY run_pk ORDER BY seq, stream) - 1)
                   * (runs.tokens + runs.frames) / runs.frames,
               stream, seq, updated_at, started_at, updated_at,
               event_kinds LIKE '% model %' OR event_kinds LIKE '% environment %'
                   OR event_kinds LIKE '% unseen %'
        FROM frames JOIN runs ON runs.pk = frames.run_pk
        """
    )


def downgrade() -> None:
    op.drop_table("arrivals")
    for name, columns in _new_columns().items():
        with op.batch_alter_table(name, table_kwargs={"sqlite_autoincrement": True}) as table:
            for column in columns:
                table.drop_column(column.name)
