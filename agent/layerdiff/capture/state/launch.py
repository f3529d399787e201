"""Which run this process belongs to: every process of one launch must reach the same answer."""

import os
import re
import shlex
import sys
import time
from hashlib import blake2b
from typing import TYPE_CHECKING

from layerdiff_core.config.settings import INTERNAL_PREFIX, Settings
from layerdiff_core.format import limits
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once

if TYPE_CHECKING:
    from layerdiff_core.format.frame import RunInfo

_INHERITED = INTERNAL_PREFIX + "LAUNCH"
_COMMAND = INTERNAL_PREFIX + "COMMAND"
_SECRET = re.compile(r"(?i)key|secret|passw|auth|credential|token(?!s|i)|://[^/]*@")
_LONGEST_COMMAND = 1000


def join(settings: Settings) -> str:
    """Return this process's launch, and set the variables by which its children inherit it."""
    if chosen := settings.given("LAUNCH_ID"):
        return chosen
    run = _digest(settings.text("PROJECT"), settings.given("RUN"))
    inherited_run, _, launch = os.environ.get(_INHERITED, "").partition(":")
    # A child with another run name than its parent's begins a launch of its own.
    if inherited_run != run:
        launch = _process_identity(os.getppid() if _is_worker() else os.getpid())
        os.environ[_INHERITED] = f"{run}:{launch}"
        os.environ[_COMMAND] = _own_command()
    return launch


def run_info(settings: Settings) -> "RunInfo":
    from layerdiff_core.format.frame import RunInfo

    project, name = _name(settings, "PROJECT") or "default", _name(settings, "RUN")
    run_id = _digest(join(settings), project, name)
    tags = (_printable(tag) for tag in (settings.given("TAGS") or "").split(","))
    distinct = tuple(dict.fromkeys(filter(None, tags)))
    if left := distinct[limits.TAGS :]:
        warn_once(
            "TAGS",
            f"LAYERDIFF_TAGS holds at most {limits.TAGS} tags, so the {len(left)} from "
            f"{left[0]!r} on are left out.",
        )
    return RunInfo(
        id=run_id,
        name=name or f"run-{run_id[:8]}",
        project=project,
        tags=distinct[: limits.TAGS],
        started_at=time.time(),
    )


def command() -> str:
    """What started the launch, for `layerdiff isolate`. Empty if it cannot be told safely."""
    return os.environ.get(_COMMAND) or _own_command()


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and size.isdecimal() and int(rank) < int(size) <= 1 << 20:
        return int(rank), int(size)
    return 0, 1


def is_own_command() -> bool:
    """Whether this process is `layerdiff ...` or `python -m layerdiff_client ...`."""
    words = iter(sys.orig_argv[1:])
    for word in words:
        if word == "-m":
            return next(words, "").partition(".")[0] in ("layerdiff", "layerdiff_client")
        if word in ("-W", "-X"):
            next(words, "")
        elif word == "-c":
            return False
        elif not word.startswith("-"):
            return os.path.basename(word) in ("layerdiff", "layerdiff.exe")
    return False


def _own_command() -> str:
    words = sys.orig_argv
    is_plain = not (_is_worker() or "-c" in words or any(map(_SECRET.search, words[1:])))
    line = shlex.join(words)
    return line if is_plain and len(line) <= _LONGEST_COMMAND and line.isprintable() else ""


def _is_worker() -> bool:
    """Whether multiprocessing or torchrun started this process, perhaps beside others."""
    if "--multiprocessing-fork" in sys.orig_argv:
        return True
    if "TORCHELASTIC_RUN_ID" in os.environ and _INHERITED not in os.environ:
        return True
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def _process_identity(pid: int) -> str:
    """An id that no other process has. The pid alone will not do, since containers reuse pids."""
    try:
        with (
            open(f"/proc/{pid}/stat", "rb") as stat,
            open("/proc/sys/kernel/random/boot_id") as boot,
        ):
            started = stat.read().rpartition(b")")[2].split()[19]
            return _digest(boot.read(), os.uname().nodename, pid, started)
    except (OSError, IndexError) as error:
        pass_on_interrupt(error)
        return os.urandom(16).hex()


def _name(settings: Settings, setting: str) -> str:
    given = settings.given(setting) or ""
    name = _printable(given)
    if name != given:
        warn_once(
            setting,
            f"LAYERDIFF_{setting} must be at most {limits.NAME_LENGTH} printable characters, "
            f"so it is {name!r}.",
        )
    return name


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", " ", text).strip()[: limits.NAME_LENGTH]


def _digest(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()
