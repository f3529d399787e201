"""Plotly's script from the installed package, cut down to the traces that the pages draw."""

import re
from importlib.util import find_spec
from pathlib import Path

from layerdiff_server.errors import UnavailableError

TRACES = ("bar", "heatmap")  # scatter is part of Plotly's core

# The bundle's last module loads the core, and then registers each other trace in turn.
_LAST = re.compile(
    rb"var [\w$]+=(?P<define>[\w$]+)\(\([\w$,]+\)=>\{var [\w$]+=[\w$]+\(\);"
    rb"[\w$]+\.register\(\[(?P<listed>[\w$(),]+)\]\)"
)
_TAIL_BYTES = 20_000


def installed() -> bytes:
    spec = find_spec("plotly")  # importing it would be slow, and only its bundle is used
    if spec is None or spec.origin is None:
        raise UnavailableError('The pages need Plotly. Run `pip install "layerdiff[server]"`.')
    return (Path(spec.origin).with_name("package_data") / "plotly.min.js").read_bytes()


def trimmed(bundle: bytes) -> bytes:
    """About a quarter of the bundle, or all of it if it is not laid out as expected.

    Each module comes after those that it needs, and our traces are among the first. So nothing
    between them and the last module is needed: maps and WebGL, mostly. The licences stay.
    """
    last = _LAST.search(bundle, max(len(bundle) - _TAIL_BYTES, 0))
    if last is None:
        return bundle
    listed = last["listed"].replace(b"()", b"").split(b",")
    entry = re.compile(
        rb"var (%b)=%b\(\([\w$,]+\)=>\{\"use strict\";[\w$]+\.exports=[\w$]+\(\)\}\);"
        % (b"|".join(map(re.escape, listed)), re.escape(last["define"]))
    )
    kept, end = [], 0
    for trace in TRACES:
        named = bundle.find(b'moduleType:"trace",name:"%b"' % trace.encode())
        if named < 0 or not (found := entry.search(bundle, named)):
            return bundle
        kept.append(found[1] + b"()")
        end = max(end, found.end())
    start = bundle[last.start() : last.start("listed")]
    return bundle[:end] + start + b",".join(kept) + bundle[last.end("listed") :]
