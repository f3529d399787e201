"""Records a block of a program as a run of its own, apart from all else that it records."""

import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from layerdiff_core.config import settings

if TYPE_CHECKING:
    from torch.nn import Module

    from layerdiff.recorder.dumping import Recorder

# Another launch may have left these in the shell. They would thin the run or send it elsewhere.
# The privacy key is applied later, by the client, if the run is stored or exported.
_CLEARED = ("STEPS", "SAMPLE", "THIN", "FILTER", "TAGS", "SERVER", "PRIVACY_KEY", "CONSOLE")


def private_variables(store: Path, name: str, **more: str | None) -> dict[str, str | None]:
    """The settings of a run that stays in the spool of `store`. None unsets a variable.

    They have the variables' names, so they suit a child process as well as a `Recorder`.
    """
    own = {"DIR": str(store), "RUN": name, "LAUNCH_ID": uuid.uuid4().hex, settings.QUIET: "1"}
    values: dict[str, str | None] = dict.fromkeys(_CLEARED) | own | more
    return {settings.PREFIX + key: value for key, value in values.items()}


def private_run(
    model: "Module", variables: Mapping[str, str | None]
) -> "AbstractContextManager[Recorder]":
    from layerdiff.recorder.dumping import Recorder

    return Recorder(settings.Settings(variables)).recording(model)
