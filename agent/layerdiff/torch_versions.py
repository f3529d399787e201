"""The versions of torch that the agent is tested with. It uses some private interfaces."""

import re

OLDEST, NEWEST = (2, 7), (2, 14)


def untested(version: str) -> str | None:
    """A warning, if the version lies outside the range."""
    number = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if OLDEST <= number <= NEWEST:
        return None
    tested = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
    return f"layerdiff is tested with torch {tested}, and this is {version}."
