"""Everything that is kept: runs, frames, comparisons and tokens, on SQLite or Postgres."""
