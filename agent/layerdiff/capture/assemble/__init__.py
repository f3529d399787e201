"""On the background thread: a call log and its summaries become a `Pass`."""
