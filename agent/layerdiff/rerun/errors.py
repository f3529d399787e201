"""Why a call cannot be run again."""


class Unchecked(Exception):
    """This call cannot be checked. The message is the reason, and is the same for like calls."""
