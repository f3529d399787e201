"""A report as short or full text for a terminal, Markdown, CSV and JUnit XML.

The last three are made to be passed on, so they hold no token ids or command lines by default.
"""

from layerdiff_core.render.bug_report import markdown
from layerdiff_core.render.junit_xml import junit
from layerdiff_core.render.short import brief
from layerdiff_core.render.spreadsheet import csv
from layerdiff_core.render.terminal import text

__all__ = ["brief", "csv", "junit", "markdown", "text"]
