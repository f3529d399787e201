"""The root of the exception tree."""


class LayerdiffError(Exception):
    """An error whose message names the value, the cause and the fix."""


class ConfigurationError(LayerdiffError):
    """A setting or an installation that cannot work."""


class FrameError(LayerdiffError):
    """Bytes that are not a frame that this version can read."""


class FrameTooLargeError(FrameError):
    """A frame beyond one of the stated limits."""


class NewerFormatError(FrameError):
    """A frame that a later version wrote. It is sound, so it must be kept."""


def first_line(error: BaseException) -> str:
    """The start of a library's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]
