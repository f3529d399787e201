"""The `layerdiff` command. A verb is a module with `configure(parser)` and `run(args) -> int`."""

import argparse
import atexit
import gc
import importlib
import io
import keyword
import os
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType

from layerdiff_client.extras import explain_missing_extra
from layerdiff_core import __version__
from layerdiff_core.config import settings
from layerdiff_core.errors import ConfigurationError, LayerdiffError
from layerdiff_core.notices import closest, notify

ERROR = 2
INTERRUPTED = 130

_OBJECTS_BETWEEN_COLLECTIONS = 5000
_RUN_MODELS = ("audit", "check", "isolate", "replay")

# Only the chosen verb's module is imported, so no command pays for another's libraries.
VERBS = {
    "demo": "find a planted fault in a real model",
    "check": "drive a serving engine, and judge it against its checkpoint",
    "serve": "start the server and the dashboard",
    "run": "record a command, in Python or llama.cpp",
    "runs": "list runs",
    "compare": "compare two runs and name the modules at fault",
    "isolate": "find every culprit, its harm and its cause",
    "audit": "check live traffic with no baseline",
    "baseline": "set or show the project's baseline",
    "regressions": "list the runs that regress against the baseline",
    "health": "show NaN, Inf, zeros, headroom and failed checks in one run",
    "replay": "run a recorded run's tokens through a reference model",
    "control": "turn recording on or off, or refilter it, in a live process",
    "tensors": "list or download a run's whole tensors",
    "project": "show or change the project's noise run, gates, limits and map",
    "upload": "send what is spooled to LAYERDIFF_SERVER",
    "import": "read another tool's dump folder, or an exported run",
    "export": "write a run to one file",
    "delete": "delete runs",
    "doctor": "explain why nothing is being recorded",
    "token": "create, list and revoke tokens",
    "prune": "delete old runs by age or total size",
    "worker": "run comparisons for a shared database",
}

_WHICH_COMMAND = """\
Which command when:
  Is this deployment right?         layerdiff check -- vllm serve MODEL
  Did my change break the model?    layerdiff run --name before -- python script.py
                                    layerdiff run --name after -- python script.py
                                    layerdiff compare before after
  What else is broken, and why?     layerdiff isolate
  Is this quantization sound?       layerdiff isolate --expect quantization
  Is live traffic right?            layerdiff audit RUN
  Where does the NaN start?         layerdiff health RUN
  What does it look like?           layerdiff serve
  Why is nothing recorded?          layerdiff doctor"""


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the locale may be ASCII, as over some SSH
            stream.reconfigure(errors="backslashreplace")
    if argv is None:
        _shorten_start_and_exit()
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return INTERRUPTED
    except (LayerdiffError, OSError) as error:
        notify(str(error))
    except Exception:
        # Python's own exit code would be 1, which `compare` uses for a regression.
        traceback.print_exc()
        notify("This error is unexpected. Please report it with the traceback above.")
    return ERROR


def _shorten_start_and_exit() -> None:
    """For a process that is only this command. A short one is mostly imports."""
    # httpx imports its own command line if it can, and rich, click and pygments with it.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    atexit.register(gc.freeze)  # the last collection then skips what is about to go anyway
    # Imports make many objects and little garbage. A model's garbage holds tensors and cannot wait.
    if set(sys.argv[1:2]).isdisjoint(_RUN_MODELS):
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] == "help":
        argv = [*argv[1:2], "--help"]
    verb = argv[0]
    if verb.startswith("-"):
        overview = _overview()
        overview.parse_args([verb])  # exits for --help and --version
        overview.error("the command comes first")
    if verb not in VERBS:
        guess = closest(verb, VERBS)
        hint = f'Closest: "{guess}". ' if guess else ""
        raise ConfigurationError(f'No command "{verb}". {hint}List them with `layerdiff --help`.')
    if verb != "doctor":  # which examines the environment as it is
        settings.warn_unknown()
        # Neither this process nor its children may record by themselves.
        os.environ.pop("LAYERDIFF_ENABLE", None)
    with explain_missing_extra(f"`layerdiff {verb}`"):
        module = load_verb(verb)
        code: int = module.run(_parse(verb_parser(verb, module), argv[1:]))
    return code


def load_verb(verb: str) -> ModuleType:
    return importlib.import_module(f"layerdiff_cli.verbs.{verb}{'_' * keyword.iskeyword(verb)}")


def verb_parser(verb: str, module: ModuleType) -> argparse.ArgumentParser:
    summary = VERBS[verb]
    parser = argparse.ArgumentParser(
        prog=f"layerdiff {verb}",
        description=f"{summary[0].upper()}{summary[1:]}.",
        allow_abbrev=False,  # or every new flag could break a script
    )
    module.configure(parser)
    return parser


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    args, unknown = parser.parse_known_args(words)
    if not unknown:
        return args
    try:
        return parser.parse_intermixed_args(words)  # as in `compare base --json candidate`
    except TypeError:  # which argparse cannot do for a verb with subcommands
        return parser.parse_args(words)


def _overview() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {verb:<13}{summary}" for verb, summary in VERBS.items())
    parser = argparse.ArgumentParser(
        prog="layerdiff",
        usage="layerdiff COMMAND [options]",
        description="Finds the layer at fault when a model's inference drifts.\n\n"
        f"{_WHICH_COMMAND}\n\nAll commands:\n{listing}",
        epilog="LAYERDIFF_ENABLE=1 LAYERDIFF_RUN=name before a Python command records it too.\n"
        "Commands use LAYERDIFF_SERVER, or the local store if it is unset.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"layerdiff {__version__}")
    return parser
