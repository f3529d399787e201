"""A report as text for a terminal, Markdown for a bug report, CSV and JUnit XML."""

from layerdiff_core.render.bug_report import markdown
from layerdiff_core.render.junit_xml import junit
from layerdiff_core.render.spreadsheet import csv
from layerdiff_core.render.terminal import text

__all__ = ["csv", "junit", "markdown", "text"]
