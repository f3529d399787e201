"""The ways in which a check fails."""

from layerdiff_core.errors import LayerdiffError


class CheckError(LayerdiffError):
    """A check that cannot reach a verdict."""


class EngineError(CheckError):
    """The engine failed, so the end of its log belongs with the message."""

    log: list[str] | None = None  # None where the check did not start the engine


class RefusedRequest(EngineError):
    """The engine answered that a request is not valid."""
