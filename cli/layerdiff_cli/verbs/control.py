"""`layerdiff control`"""

import argparse

from layerdiff_cli import common
from layerdiff_core.models import api
from layerdiff_core.notices import notify

_TEXT_FLAGS = {
    "include": "RULES",
    "exclude": "RULES",
    "steps": "STEPS",
    "full": "RULES",
    "filter": "EXPRESSION",
    "sample": "SHARE",
}
_ENABLED = {"on": True, "off": False}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With only a run, shows its overrides. Its processes follow within seconds."
    parser.add_argument("run", metavar="RUN", help="a name or an id")
    parser.add_argument(
        "switch",
        nargs="?",
        type=str.lower,
        choices=(*_ENABLED, "reset"),
        help="resume or pause recording, or remove every override",
    )
    for name, metavar in _TEXT_FLAGS.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=f"override LAYERDIFF_{name.upper()}")
    common.add_project(parser)
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    changes: dict[str, bool | str | None] = {}
    if args.switch == "reset":
        changes = dict.fromkeys(api.Control.model_fields)
    elif args.switch:
        changes["enabled"] = _ENABLED[args.switch]
    changes |= {name: value for name in _TEXT_FLAGS if (value := getattr(args, name)) is not None}
    with common.open_client(args) as client:
        chosen = client.run(args.run)
        control = client.control(chosen.id, **changes)
    if changes and chosen.state == "finished":
        notify(f'The run "{chosen.name}" has finished, so no process will follow this.')
    if args.json:
        common.emit_json(control)
    else:
        rows = [[name, _shown(value)] for name, value in control.model_dump().items()]
        common.emit_table(["setting", "override"], rows)
    return 0


def _shown(value: bool | str | None) -> str:
    if isinstance(value, str):
        return value or '""'
    return {True: "on", False: "off", None: "-"}[value]
