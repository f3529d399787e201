"""The git state of the program's checkout. Asking takes a while, so no hook may do it."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from layerdiff_core.format import limits
from layerdiff_core.format.frame import RunInfo
from layerdiff_core.models.git_state import GitState

_SECONDS = 1.0  # for each command; an exiting process may be waiting
# CI checks out a detached head, and names the branch in one of these.
_BRANCH_VARIABLES = ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME", "BUILDKITE_BRANCH")


def with_git_state(run: RunInfo) -> RunInfo:
    """Add the state of the checkout that holds the working folder or the script, if any does."""
    # Our own command is no part of the user's code, though it may be installed in its checkout.
    script = sys.argv[:1] if "layerdiff_cli" not in sys.modules else []
    with suppress(OSError, ValidationError):
        for start in (Path.cwd(), Path(*script).absolute()):
            for folder in (start, *start.parents):
                if (folder / ".git").exists():
                    return run.model_copy(update={"git": _state_of(folder)})
    return run


@cache
def _state_of(checkout: Path) -> GitState | None:
    head = _git(checkout, "rev-parse", "--is-shallow-repository", "HEAD", "--abbrev-ref", "HEAD")
    if not head:
        return None
    is_shallow, commit, branch = [*head.splitlines(), "", ""][:3]
    if branch == "HEAD":
        branch = next(filter(None, map(os.environ.get, _BRANCH_VARIABLES)), "")
    changes = _git(checkout, "status", "--porcelain", "--untracked-files=no")
    dirty = None if changes is None else bool(changes)
    time = _git(checkout, "rev-list", "--timestamp", "--max-count=1", commit) or ""
    depth = _git(checkout, "rev-list", "--count", commit) if is_shallow == "false" else None
    return GitState(
        commit=commit,
        branch=branch[: limits.NAME_LENGTH],
        dirty=dirty,
        time=int(time.split()[0]) if time else None,
        depth=int(depth) if depth else None,
    )


def _git(checkout: Path, *words: str) -> str | None:
    # These options leave the index unlocked, and start no file watcher.
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", checkout, *words]
    try:
        done = subprocess.run(
            list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None
    return None if done.returncode else done.stdout.decode(errors="replace").strip()
