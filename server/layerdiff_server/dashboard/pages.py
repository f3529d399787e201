"""The pages. Each is an empty shell, which its script fills from the views.

They all lie at one depth and link relatively, so they work under any path prefix.
"""

import re
from collections.abc import Callable
from html import escape

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from layerdiff_core import settings
from layerdiff_server.dashboard import assets
from layerdiff_server.web.dependencies import Reader

router = APIRouter()

# Plotly writes inline styles, and draws heatmaps as data: images.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'"
)
_PAGES = {
    "/": "runs",
    "/compare": "compare",
    "/module": "module",
    "/run": "run",
    "/history": "history",
}


def sign_in_page(request: Request, message: str) -> Response:
    kept = "".join(
        f'<input type="hidden" name="{escape(name)}" value="{escape(value)}">'
        for name, value in request.query_params.multi_items()
        if name != "token"
    )
    told = re.sub("`([^`]+)`", r"<code>\1</code>", escape(message))
    body = f"""<body><form class="card sign-in">
<span class="brand"><span class="logo"></span>layerdiff</span>
<p class="muted">{told}</p>{kept}
<input type="password" name="token" aria-label="Token" placeholder="Token" required autofocus>
<button class="primary">Sign in</button>
</form></body>"""
    return _document(request, "", body, status=401)


def _page(name: str) -> Callable[[Request, Reader], Response]:
    def page(request: Request, ctx: Reader) -> Response:
        modules = assets.module_closure(f"pages/{name}/page.js")
        head = "".join(f'<link rel="modulepreload" href="{_static(path)}">' for path in modules)
        head += f'\n<script type="module" src="{_static(modules[0])}"></script>'
        if "lib/plot.js" in modules:
            head += (
                f'\n<link id="plotly" rel="preload" as="script" href="{_static(assets.PLOTLY)}">'
            )
        admin = " data-admin" if ctx.identity.allows("admin") else ""
        admin += " data-own-store" * (settings.text("DIR") is not None)
        body = f"""<body data-project="{escape(ctx.project)}"{admin}>
<noscript>The dashboard needs JavaScript. <code>layerdiff compare</code> does not.</noscript>
</body>"""
        return _document(request, head, body)

    return page


def _document(request: Request, head: str, body: str, status: int = 200) -> Response:
    styles = "".join(f'<link rel="stylesheet" href="{_static(path)}">' for path in assets.STYLES)
    # Under a prefix with no final slash, relative addresses miss. This script then mends that.
    root = escape(request.scope["root_path"])
    content = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>layerdiff</title>
<link rel="icon" href="{_static("icon.svg")}">
<script src="{root + "/" if root else ""}{_static("first-paint.js")}" data-root="{root}"></script>
{styles}
{head}
</head>
{body}
</html>"""
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"}
    return HTMLResponse(content, status, headers)


def _static(path: str) -> str:
    return f"static/{assets.version()}/{path}"


for _path, _name in _PAGES.items():
    router.add_api_route(_path, _page(_name), name=f"{_name}_page")
