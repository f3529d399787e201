"""A real browser that notes console errors, and reaches nothing but the server under test."""

import os
import shutil
from contextlib import contextmanager

from tests.support.requirements import missing

PROGRAMS = {
    "chromium": ("chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox", "firefox-esr"),
}
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_OPTIONS = {
    "chromium": {"args": _FLAGS},
    # This channel speaks WebDriver BiDi, so it needs no patched build.
    "firefox": {"channel": "moz-firefox", "firefox_user_prefs": {"network.dns.disabled": True}},
}
LAPTOP = {"width": 1366, "height": 768}


@contextmanager
def open_browser():
    """Chromium, or with TEST_BROWSER=firefox the installed Firefox."""
    from playwright.sync_api import sync_playwright

    name = os.environ.get("TEST_BROWSER", "chromium")
    program = next(filter(None, map(shutil.which, PROGRAMS[name])), None)
    if program is None:
        missing(
            name.title(), f"Install it, for example with `apt-get install {PROGRAMS[name][0]}`."
        )
    with sync_playwright() as playwright:
        browser = getattr(playwright, name).launch(executable_path=program, **_OPTIONS[name])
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


@contextmanager
def signed_in_page(server):
    """A page of a new browser. Any console error or outside request fails the test."""
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)  # only ends a hang
    with open_browser() as browser:
        page = browser.new_page(viewport=LAPTOP, base_url=f"{server.url}/")
        page.set_default_timeout(60_000)
        page.request.get("./", params={"token": server.token})
        faults = watch(page, server.url)
        yield page
        assert faults == []
