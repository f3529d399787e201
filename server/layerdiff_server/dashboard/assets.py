"""The dashboard's own files, and Plotly's bundle from the installed package."""

import json
from base64 import b64encode
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

from layerdiff_server.errors import UnavailableError

PLOTLY = "plotly.min.js"
STYLES = [f"css/{name}.css" for name in ("theme", "base", "controls", "cards", "heatmap")]

_STATIC = Path(__file__).with_name("static")


@cache
def files() -> dict[str, bytes]:
    """By path. A request can only name a key of this table, never a place on disk."""
    own = [path for path in sorted(_STATIC.rglob("*")) if path.suffix in (".js", ".css", ".svg")]
    table = {path.relative_to(_STATIC).as_posix(): path.read_bytes() for path in own}
    return {**table, PLOTLY: _plotly_bundle().read_bytes()}


@cache
def version() -> str:
    """A hash of all the files. It is in their addresses, so browsers can cache them for ever."""
    return sha256(b"".join(files().values())).hexdigest()[:12]


def text(path: str) -> str:
    return files()[path].decode().replace("\r\n", "\n")


def modules(*folders: str) -> list[str]:
    """The JavaScript modules in these folders, or in any. Each is imported by this bare name."""
    found = (path for path in files() if "/" in path and path.endswith(".js"))
    return [path for path in found if path.startswith(folders or "")]


def import_map(address_of: Callable[[str], str]) -> str:
    return json.dumps({"imports": {path: address_of(path) for path in modules()}})


def script_hash(source: str) -> str:
    """The source expression with which a content security policy allows this inline script."""
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"


def _plotly_bundle() -> Path:
    spec = find_spec("plotly")  # importing it would be slow, and only its bundle is used
    if spec is None or spec.origin is None:
        raise UnavailableError('The pages need Plotly. Run `pip install "layerdiff[server]"`.')
    return Path(spec.origin).with_name("package_data") / PLOTLY
