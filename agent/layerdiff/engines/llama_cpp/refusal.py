"""Says why a llama.cpp program is not recorded."""

from layerdiff.capture.stream import writer
from layerdiff.capture.stream.unseen import report_unseen

_OTHER_BUILD = "docs/engines/llama-cpp.md lists the builds and programs that can be recorded."


def refuse(reason: str, fix: str = _OTHER_BUILD) -> None:
    """The run is made all the same, so that its name does not mean an older one."""
    writer.note_work()
    report_unseen(f"llama.cpp is not recorded, because {reason}.", fix)
