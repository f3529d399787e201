"""A real Chromium that notes console errors, and reaches nothing but the server under test."""

import shutil
from contextlib import contextmanager

from tests.support.requirements import missing

PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
LAPTOP = {"width": 1366, "height": 768}


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if program is None:
        missing("Chromium", "Install it, for example with `apt-get install chromium`.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def watch(page, origin):
    """A list that fills with the page's errors and its requests to anywhere but `origin`."""
    faults = []

    def on_request(request):
        if not request.url.startswith((origin, "data:", "blob:")):
            faults.append(f"outside request: {request.url}")

    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(f"{error}\n{error.stack}"))
    page.on("dialog", lambda dialog: faults.append(f"a script opened {dialog.message!r}"))
    page.on("request", on_request)
    return faults
