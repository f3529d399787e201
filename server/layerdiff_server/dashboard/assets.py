"""The files that the pages load, made from those in `static/` and from Plotly's bundle."""

import gzip
from functools import cache
from hashlib import sha256
from pathlib import Path

from layerdiff_server.dashboard import plotly_bundle
from layerdiff_server.dashboard.linking import linked

PLOTLY = "plotly.min.js"
STYLES = "styles.css"

_STATIC = Path(__file__).with_name("static")
_STYLE_ORDER = ("theme", "base", "controls", "cards", "heatmap")
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def sources() -> dict[str, str]:
    """By path. A script is imported by this bare name."""
    found = (path for path in sorted(_STATIC.rglob("*")) if path.suffix in _MEDIA_TYPES)
    return {path.relative_to(_STATIC).as_posix(): path.read_text("utf-8") for path in found}


@cache
def files() -> dict[str, bytes]:
    """By path. A request can only name a key of this table, never a place on disk."""
    own = sources()
    entries = [path for path in own if path.endswith(("/page.js", "/exported.js"))]
    texts = {
        **{path: own[path] for path in ("first-paint.js", "icon.svg")},
        **{path: linked(path, own) for path in entries},
        STYLES: "".join(own[f"css/{name}.css"] for name in _STYLE_ORDER),
    }
    plotly = plotly_bundle.trimmed(plotly_bundle.installed())
    return {**{path: text.encode() for path, text in texts.items()}, PLOTLY: plotly}


@cache
def version() -> str:
    """A hash of all the files. It is in their addresses, so browsers can cache them for ever."""
    return sha256(b"".join(files().values())).hexdigest()[:12]


@cache
def compressed(path: str) -> bytes:
    return gzip.compress(files()[path], 1)


def media_type(path: str) -> str:
    return _MEDIA_TYPES[Path(path).suffix]
