"""`layerdiff project`"""

import argparse
from typing import Any

from layerdiff_cli import common, compare_options
from layerdiff_client.client import request_body
from layerdiff_core.models import api
from layerdiff_core.models.gates import flag_of
from layerdiff_core.models.report import CompareOptions

_PARTS = {"limits": "limits", "classes": "classes", "map": "module_map", "gates": "gates"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no flags, shows the settings. A change recompares the project's runs."
    parser.add_argument("--noise", metavar="RUN", help="a known-good run that sets the noise floor")
    compare_options.add_flags(parser)
    parser.add_argument(
        "--clear",
        action="append",
        default=[],
        choices=("noise", *_PARTS),
        help="remove these settings before adding any",
    )
    common.add_project(parser)
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    with common.open_client(args) as client:
        current = client.rest.call(api.ProjectSettings, "GET", "/settings")
        changes: dict[str, Any] = {}
        if args.noise is not None or "noise" in args.clear:
            changes["noise"] = args.noise or None
        cleared = {field for part, field in _PARTS.items() if part in args.clear}
        if cleared or compare_options.are_given(args):
            kept = CompareOptions(**current.options.model_dump(exclude=cleared))
            changes["options"] = compare_options.laid_over(kept, args)
        if changes:
            change = request_body(api.ProjectSettingsChange, **changes)
            current = client.rest.call(api.ProjectSettings, "PUT", "/settings", change)
    if args.json:
        common.emit_json(current)
    else:
        common.emit_table(["setting", "for", "value"], _rows(current))
    return 0


def _rows(current: api.ProjectSettings) -> list[list[str]]:
    noise, options = current.noise, current.options
    return [
        ["noise run", "", f"{noise.name} ({noise.id[:8]})" if noise else "none"],
        *(["limit", rule, f"{limit:g}"] for rule, limit in options.limits.items()),
        *(["gate", flag_of(gate), f"{limit:g}"] for gate, limit in options.gates.limits().items()),
        *(["class", rule, letter] for rule, letter in options.classes.items()),
        *(
            ["map", path, target if isinstance(target, str) else ", ".join(target)]
            for path, target in options.module_map.items()
        ),
    ]
