"""Opens the checkpoint behind a reference, whatever its format."""

from pathlib import Path

from layerdiff.tools.replay.checkpoint import Checkpoint
from layerdiff_client.extras import explain_missing_extra
from layerdiff_core.notices import warn_once


def open_checkpoint(source: str, revision: str | None = None) -> Checkpoint:
    if not is_gguf(source):
        return Checkpoint(source, revision)
    with explain_missing_extra("A GGUF file"):
        from layerdiff.tools.replay.gguf_weights import GgufCheckpoint

    return GgufCheckpoint(source)


def round_as_served(checkpoint: Checkpoint, served: str) -> str | None:
    """If a quantized GGUF file was served, give the checkpoint its rounding, and return a note."""
    if not is_gguf(served) or is_gguf(checkpoint.source):
        return None
    with explain_missing_extra("A GGUF file"):
        from layerdiff.tools.replay.gguf_weights import Requantized

    if not (rounding := Requantized(Path(served))):
        return None
    checkpoint.as_served = rounding
    note = (
        f"The reference has the quantized weights of {Path(served).name}, wherever they are the "
        "checkpoint's after rounding. What the quantization costs in accuracy is not judged."
    )
    warn_once(note)
    return note


def lacks_chat_template(served: str) -> bool:
    """llama-server then uses one of its own."""
    if not is_gguf(served):
        return False
    from layerdiff.engines.llama_cpp.model_file import ModelFile

    return not ModelFile(Path(served)).has_chat_template


def is_gguf(source: str) -> bool:
    """By its content, since a downloaded file may be named by its hash."""
    try:
        with Path(source).expanduser().open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False
