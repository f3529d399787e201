"""The database and the bucket: connections, tables and migrations."""
