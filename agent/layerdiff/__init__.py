"""The agent: records layer summaries inside an inference process."""
