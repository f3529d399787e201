"""For every fault of the zoo, the pages say what the REST API says."""

import pytest

from layerdiff.recorder.private_run import private_run
from tests.gates.conftest import fresh_agent  # noqa: F401
from tests.support.browser import LAPTOP, open_browser, watch
from tests.support.heatmaps import drawn
from tests.support.servers import server  # noqa: F401
from tests.sweeps.test_smollm2 import zoo  # noqa: F401

pytestmark = pytest.mark.sweep


def test_the_pages_agree_with_the_api(zoo, server):  # noqa: F811
    def record(name, model):
        with private_run(model, server.env | {"LAYERDIFF_RUN": name}):
            zoo.serve(model, zoo.token_ids())

    record("base", zoo.load())
    with open_browser() as browser:
        page = browser.new_page(viewport=LAPTOP, base_url=server.url)
        faults = watch(page, server.url)
        page.goto(f"/?token={server.token}")
        for name, plant in zoo.FAULTS.items():
            model = zoo.load(attention="eager")
            plant(model, 14)
            record(name, model)
            pair = f"baseline=base&candidate={name}"
            culprits = server.http.get(f"/api/v1/compare?{pair}").json()["culprits"]
            health = server.http.get(f"/api/v1/runs/{name}/health").json()["items"]
            modules = [culprit["module"] for culprit in culprits]
            assert modules, name

            page.goto(f"/compare?{pair}")
            drawn(page)
            assert page.locator("#culprits a").all_inner_texts() == modules
            marked = page.locator("tbody tr", has=page.locator(".badge", has_text="culprit"))
            assert set(marked.locator("a").all_inner_texts()) == set(modules)
            for badge in page.locator("#culprits .badge", has_text="gain").all_inner_texts():
                gains = [
                    number(row.locator("td.numeric").nth(3).inner_text()) for row in marked.all()
                ]
                assert any(number(badge) == pytest.approx(gain, rel=0.06) for gain in gains), name

            page.goto(f"/run?run={name}")
            drawn(page)
            makers = [each["module"] for each in health if each["kind"] == "nonfinite"][:1]
            assert page.locator(".notice.bad code").all_inner_texts() == makers
        assert faults == []


def number(text):
    return float(text.rpartition("≈")[2].strip(" ×\xa0\u202f").replace(",", ""))
