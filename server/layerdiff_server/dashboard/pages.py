"""The pages. Each is an empty shell, which its script fills from the views.

They all lie at one depth and link relatively, so they work under any path prefix.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from html import escape
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from layerdiff_core.config import settings
from layerdiff_core.config.typed_text import is_age
from layerdiff_server.api.web.dependencies import Context, During, Reader
from layerdiff_server.dashboard import assets
from layerdiff_server.errors import RequestError
from layerdiff_server.store.runs.listing import moment
from layerdiff_server.store.runs.window import Window

router = APIRouter()

# Plotly writes inline styles, and draws heatmaps as data: images.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'"
)
_RUN_PARAMETERS = ("run", "candidate", "baseline", "noise")
_PAGES = {
    "/": "runs",
    "/compare": "compare",
    "/module": "module",
    "/run": "run",
    "/history": "history",
}


def sign_in_page(request: Request, message: str, status: int) -> Response:
    kept = "".join(
        f'<input type="hidden" name="{escape(name)}" value="{escape(value)}">'
        for name, value in request.query_params.multi_items()
        if name != "token"
    )
    go_on = ""
    if getattr(request.state, "is_signed_in", False):
        go_on = '<a href="">Go on with the token that you signed in with before</a>'
    told = re.sub("`([^`]+)`", r"<code>\1</code>", escape(message))
    body = f"""<body><form class="card sign-in">
<span class="brand"><span class="logo"></span>layerdiff</span>
<p class="muted">{told}</p>{kept}
<input type="password" name="token" aria-label="Token" placeholder="Token" required autofocus>
<button class="primary">Sign in</button>{go_on}
</form></body>"""
    return _document(request, "", body, status)


def _page(name: str) -> Callable[[Request, Reader, During], Response]:
    def page(request: Request, ctx: Reader, window: During) -> Response:
        if changes := _settled(request, ctx, window):
            kept = [item for item in request.query_params.multi_items() if item[0] not in changes]
            return RedirectResponse(f"?{urlencode([*changes.items(), *kept], safe=':')}", 303)
        entry = _static(f"pages/{name}/page.js")
        head = f'<script defer src="{entry}"></script>'
        if name != "runs":
            head += (
                f'\n<link id="plotly" rel="preload" as="script" href="{_static(assets.PLOTLY)}">'
            )
        rights = " data-prompts" * ctx.sees_prompts
        if ctx.identity.allows("admin"):
            file = "" if settings.given("TOKEN") else ctx.store.directory / settings.TOKEN_FILE
            rights += f' data-admin data-token-file="{escape(str(file))}"'
        body = f"""<body data-project="{escape(ctx.project)}"{rights}>
<noscript>The dashboard needs JavaScript. <code>layerdiff compare</code> does not.</noscript>
</body>"""
        return _document(request, head, body)

    return page


def _settled(request: Request, ctx: Context, window: Window) -> dict[str, str]:
    """What the address must gain: a time for each age, and the project of the runs that it names.

    An age would name another window at each poll, and so start another comparison.
    """
    query = request.query_params
    changes = {
        end: f"{moment(time):%Y-%m-%dT%H:%M:%SZ}"
        for end, time in vars(window).items()
        if is_age(query.get(end, ""))
    }
    if ctx.given_project is None:
        with suppress(RequestError):  # the page's own request reports it
            projects = {ctx.run(query[key]).project for key in _RUN_PARAMETERS if query.get(key)}
            if len(projects) == 1 and ctx.project not in projects:
                changes["project"] = projects.pop()
    return changes


def _document(request: Request, head: str, body: str, status: int = 200) -> Response:
    # Relative addresses fail under a prefix with no final slash. first-paint.js adds the slash.
    root = escape(request.scope["root_path"])
    content = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>layerdiff</title>
<link rel="icon" href="{_static("icon.svg")}">
<script src="{root + "/" if root else ""}{_static("first-paint.js")}" data-root="{root}"></script>
<link rel="stylesheet" href="{_static(assets.STYLES)}">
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
