import uuid

import numpy as np
import pytest

from tests.support.block_runs import add_error, block_frames, set_element, with_results
from tests.support.browser import LAPTOP, open_browser, watch
from tests.support.servers import Server, wait_for


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """A server under a path prefix. Tests that change anything use a project of their own."""
    with Server(tmp_path_factory.mktemp("dashboard") / "store", "--prefix", "/tools/ld") as server:
        server.send(with_results(block_frames("base", tags=["main"])))
        server.send(block_frames("same", tags=["main"]))
        broken = block_frames("broken", {"blocks.5.mlp": add_error(4)}, tags=["nightly"])
        server.send(with_results(broken, drift=0.5))
        server.send(block_frames("nan", {"blocks.8.attention": set_element(11, 3, np.nan)}))
        server.http.put("/api/v1/baseline", json={"run": "base"}).raise_for_status()
        for run in ("same", "broken", "nan"):
            server.http.get("/api/v1/compare", params={"candidate": run}).raise_for_status()
        yield server


@pytest.fixture(scope="package")
def context(site):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)  # only ends a hang
    with open_browser() as browser:
        context = browser.new_context(viewport=LAPTOP, base_url=f"{site.url.rstrip('/')}/")
        context.set_default_timeout(60_000)
        context.request.get("./", params={"token": site.token})
        yield context


@pytest.fixture
def page(context, site):
    """Signed in. The test fails on any console error or outside request left in `page.faults`."""
    page = context.new_page()
    page.faults = watch(page, site.url)
    yield page
    page.close()
    assert page.faults == []


@pytest.fixture
def project(site):
    """Sends runs to a project of its own, and waits for their verdicts."""
    name = uuid.uuid4().hex

    def send(run, faults=None, baseline=False, **how):
        site.send(block_frames(run, faults, project=name, **how))
        if baseline:
            site.http.put(f"/api/v1/baseline?project={name}", json={"run": run})
        wait_for(lambda: not site.http.get(f"/api/v1/regressions?project={name}").json()["pending"])

    send.name = name
    return send
