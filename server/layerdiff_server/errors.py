"""Errors that the caller can act on, each with its HTTP status."""

from layerdiff_core.errors import LayerdiffError


class RequestError(LayerdiffError):
    status = 400


class UnauthorizedError(RequestError):
    status = 401


class ForbiddenError(RequestError):
    status = 403


class NotFoundError(RequestError):
    status = 404


class SlowBodyError(RequestError):
    status = 408


class ConflictError(RequestError):
    status = 409


class TooLargeError(RequestError):
    status = 413


class InvalidError(RequestError):
    status = 422


class OverloadedError(RequestError):
    status = 429


class ComparisonFailedError(RequestError):
    status = 500


class LostFrameError(RequestError):
    """The bucket answers, but lacks a frame. Unlike an outage, waiting does not mend it."""

    status = 410


class UnavailableError(RequestError):
    """The database or the object store cannot be used."""

    status = 503


class SupersededError(UnavailableError):
    """A result was replaced, or a frame trimmed, while it was being read."""
