"""The public names, one a line. After adding some: python -m tests.compatibility.surface"""

import argparse
import inspect
import tempfile
from pathlib import Path

import layerdiff
import layerdiff_client
from layerdiff_client import cli
from layerdiff_core import settings
from layerdiff_server.services import Services
from layerdiff_server.store.store import Store
from tests.server.harness import Api

PINNED = Path(__file__).with_name("surface.txt")


def surface(openapi):
    lines = [f"variable {settings.PREFIX}{name}" for name in settings.SETTINGS]
    for package in (layerdiff, layerdiff_client):
        for name in package.__all__:
            lines += _python(f"{package.__name__}.{name}", getattr(package, name))
    for verb in cli.VERBS:
        lines += _flags(f"command {verb}", cli.verb_parser(verb, cli.load_verb(verb)))
    for path, methods in openapi["paths"].items():
        for method, route in methods.items():
            name = f"route {method.upper()} {path}"
            lines += [name, *(f"{name} {p['name']}" for p in route.get("parameters", ()))]
    for name, schema in openapi["components"]["schemas"].items():
        lines += [f"field {name}.{key}" for key in schema.get("properties", ())]
    return set(lines)


def _python(name, value):
    yield f"python {name}"
    if inspect.isclass(value) and issubclass(value, Exception):
        return
    if callable(value):
        parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
        for place, parameter in enumerate(parameters):
            where = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else place
            yield f"python {name} {where} {parameter.name}"
    if not inspect.isroutine(value):
        for method, function in inspect.getmembers(value, inspect.isroutine):
            if not method.startswith("_"):
                yield from _python(f"{name}.{method}", function)


def _flags(name, parser):
    yield name
    for action in parser._actions:
        yield from (f"{name} {flag}" for flag in action.option_strings if action.dest != "help")
        if isinstance(action, argparse._SubParsersAction):
            for word, child in action.choices.items():
                yield from _flags(f"{name} {word}", child)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Api(Services(Store.open(Path(folder)))) as api:
        lines = surface(api.app.openapi()) | set(PINNED.read_text().splitlines())
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))
