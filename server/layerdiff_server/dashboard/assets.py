"""The dashboard's own files, and Plotly's bundle from the installed package."""

import posixpath
import re
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

from layerdiff_server.errors import UnavailableError

PLOTLY = "plotly.min.js"
STYLES = [f"css/{name}.css" for name in ("theme", "base", "controls", "cards", "heatmap")]
IMPORT = re.compile(r'(?<= from ")\.[^"]+(?=";$)', re.MULTILINE)

_STATIC = Path(__file__).with_name("static")


@cache
def files() -> dict[str, bytes]:
    """By path. A request can only name a key of this table, never a place on disk."""
    own = [path for path in sorted(_STATIC.rglob("*")) if path.suffix in (".js", ".css", ".svg")]
    table = {path.relative_to(_STATIC).as_posix(): path.read_bytes() for path in own}
    return {**table, PLOTLY: _plotly_bundle().read_bytes()}


@cache
def version() -> str:
    """Part of every file's address, so that browsers may keep the files for ever."""
    digest = sha256()
    for content in files().values():
        digest.update(content)
    return digest.hexdigest()[:12]


def text(path: str) -> str:
    return files()[path].decode().replace("\r\n", "\n")


def resolve(importer: str, relative: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(importer), relative))


@cache
def module_closure(entry: str) -> list[str]:
    """A JavaScript module and all that it imports."""
    found = [entry]
    for path in found:
        imported = (resolve(path, relative) for relative in IMPORT.findall(text(path)))
        found += [module for module in imported if module not in found]
    return found


def _plotly_bundle() -> Path:
    spec = find_spec("plotly")  # importing it would be slow, and only its bundle is used
    if spec is None or spec.origin is None:
        raise UnavailableError('The pages need Plotly. Run `pip install "layerdiff[server]"`.')
    return Path(spec.origin).with_name("package_data") / PLOTLY
