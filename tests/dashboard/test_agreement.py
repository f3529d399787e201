"""The pages say what the REST API says, and keep what the reader chose."""

import base64
import shutil
import socket
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from layerdiff_analysis.tile import CellState
from tests.support.block_runs import add_error, block_frames, set_element
from tests.support.heatmaps import drawn, row_names
from tests.support.requirements import missing
from tests.support.servers import Server, free_port, wait_for

PAIR = "baseline=base&candidate=broken"


def test_the_banner_names_the_maker_of_nan_and_no_mask(page, site, project):
    project("masked", {"blocks.13.mlp": set_element(3, 0, -np.inf)})
    for run, scope in (("masked", f"&project={project.name}"), ("nan", "")):
        health = site.http.get(f"/api/v1/runs/{run}/health?{scope}").json()["items"]
        makers = [each["module"] for each in health if each["kind"] == "nonfinite"][:1]
        page.goto(f"run?run={run}{scope}")
        drawn(page)
        assert page.locator(".notice.bad code").all_inner_texts() == makers


def test_a_culprits_gain_is_one_number(page, site, project):
    project("base", baseline=True)
    project("one row", {"blocks.5.mlp": set_element(4, 3, 90.0)})
    report = site.http.get(f"/api/v1/compare?candidate=one row&project={project.name}").json()
    gains = {layer["module"]: layer["gain"] for layer in report["layers"]}
    assert gains["blocks.5.mlp"] == report["culprits"][0]["gain"] > 100


def test_nan_is_added_by_one_module_and_sorts_first(page, site):
    query = {"candidate": "nan", "error": "added", "fold": "none"}
    heatmap = site.http.get("/api/v1/views/comparison/heatmap", params=query).json()
    rows = [heading["label"] for heading in heatmap["rows"]["headings"]]
    states = np.frombuffer(base64.b64decode(heatmap["states"]), np.uint8).reshape(len(rows), -1)
    broken = (states == CellState.NONFINITE).any(axis=1)
    assert np.array(rows)[broken].tolist() == ["blocks.8.attention"]
    page.goto("compare?candidate=nan&sort=rel_l2")
    expect(page.locator("tbody tr").first).to_contain_text("NaN or Inf")


def test_a_parents_output_is_not_shown_as_an_input(page):
    page.goto(f"module?{PAIR}&module=head")
    row = page.locator("tr", has_text="inside").first
    expect(row.locator("td.numeric")).to_have_text(["–"] * 3)


@pytest.mark.slow
def test_history_follows_faults_fixes_and_the_baseline(page, project):
    def story():
        page.goto(f"history?project={project.name}")
        page.locator("tbody tr").first.wait_for()
        return " ".join(page.locator("p.notice").all_inner_texts()), page.locator(
            ".notice.bad"
        ).count()

    project("base", baseline=True)
    project("one", {"blocks.2.mlp": add_error()})
    project("two", {"blocks.7.mlp": add_error()})
    words, is_red = story()
    assert is_red and "starts with two, after one. At fault: blocks.7.mlp" in words
    project("fixed")
    words, is_red = story()
    assert not is_red and "Fixed by fixed" in words
    project("meant", {"blocks.3.mlp": add_error()}, baseline=True)
    assert story() == ("", 0)


@pytest.mark.parametrize("path", ["./", "history"])
def test_a_run_with_nan_is_marked(page, path):
    page.goto(path)
    expect(
        page.locator("tr", has=page.get_by_role("link", name="nan", exact=True)).locator(
            ".badge", has_text="NaN"
        )
    ).to_be_visible()


@pytest.mark.slow
def test_elements_follow_the_filters(page):
    page.goto(f"module?{PAIR}&module=blocks.5.mlp&phase=decode")
    worst = page.locator("section.card", has_text="Worst elements").locator(
        "tbody tr td:first-child"
    )
    worst.first.wait_for()
    positions = [int(text.split(" · ")[-1].split()[0]) for text in worst.all_inner_texts()]
    assert min(positions) >= 10


@pytest.mark.slow
def test_links_and_the_export_keep_the_view(page, tmp_path):
    page.goto(f"compare?{PAIR}")
    drawn(page)
    page.get_by_label("Metric").select_option("snr_db")
    page.get_by_label("Phase").select_option("decode")
    page.locator("#culprits a").first.click()
    page.get_by_role("link", name="Next").click()
    page.get_by_role("link", name="against").click()
    assert "metric=snr_db" in page.url and "phase=decode" in page.url
    page.get_by_text("Export", exact=True).click()
    with page.expect_download() as download:
        page.get_by_text("This page").click()
    assert download.value.suggested_filename == "broken-vs-base.html"
    download.value.save_as(tmp_path / "saved.html")
    live = {}
    for rule in ("*.mlp", "layers:3-7", "layers:2&norm"):
        page.goto(f"compare?{PAIR}&modules={rule.replace('&', '%26')}")
        drawn(page)
        live[rule] = row_names(page)
    page.goto((tmp_path / "saved.html").as_uri())
    expect(page.get_by_label("Metric")).to_have_value("snr_db")
    for rule, names in live.items():
        page.get_by_label("Filter modules").fill(rule)
        wait_for(lambda names=names: row_names(page) == names, rule, 30)
    page.faults[:] = [fault for fault in page.faults if "file://" not in fault]


@pytest.mark.slow
def test_a_run_recorded_again_takes_over_the_links(page, site, project):
    project("base", baseline=True)
    project("again")
    page.goto(f"compare?project={project.name}&baseline=base&candidate=again")
    drawn(page)
    project("again", {"blocks.2.mlp": add_error()})
    newest = site.http.get(f"/api/v1/runs/again?project={project.name}").json()["id"]
    wait_for(lambda: newest in page.get_by_role("link", name="Swap").get_attribute("href"))


@pytest.mark.slow
def test_an_open_menu_stays_and_the_heatmap_recovers(page, project):
    project("one")
    page.goto(f"./?project={project.name}")
    menu = page.get_by_label("Verdict").element_handle()
    menu.click()
    project("two")
    page.get_by_role("link", name="two").wait_for()
    assert menu.evaluate("menu => menu.isConnected")
    page.goto(f"compare?{PAIR}")
    drawn(page)
    page.route("**/heatmap?*", lambda route: route.abort(), times=1)
    page.get_by_label("Metric").select_option("cosine")
    page.get_by_role("alert").wait_for()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.faults.clear()  # the request that was cut


@pytest.mark.slow
@pytest.mark.parametrize("upstream", ["", "/"], ids=["prefix kept", "prefix stripped"])
def test_behind_a_reverse_proxy(context, tmp_path, upstream):
    if not shutil.which("nginx"):
        missing("nginx", "Install it, for example with `apt-get install nginx-light`.")
    with Server(tmp_path / "store", "--prefix", "/ld") as server:
        server.send(block_frames("secret"))
        port, target = free_port(), server.url.split("/ld")[0] + upstream
        folders = "".join(
            f"{k}_temp_path {tmp_path};"
            for k in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        places = "".join(
            f"location {at} {{ proxy_pass {target}; proxy_set_header Host $http_host; }}"
            for at in ("= /ld", "/ld/")
        )
        (tmp_path / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
            f"http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port}; {places} }} }}"
        )
        proxy = subprocess.Popen(["nginx", "-e", "stderr", "-c", tmp_path / "nginx.conf"])
        try:
            wait_for(lambda: accepts(port))
            made = server.http.post("/api/v1/tokens", json={"name": "n", "scopes": ["read"]}).json()
            page = context.browser.new_page()
            page.goto(f"http://127.0.0.1:{port}/ld/?token=wrong")
            assert "wrong" not in page.url
            page.goto(f"http://127.0.0.1:{port}/ld?token={made['token']}")
            page.goto(f"http://127.0.0.1:{port}/ld", wait_until="commit")
            expect(page.get_by_role("link", name="secret")).to_be_visible()
            server.http.delete(f"/api/v1/tokens/{made['id']}").raise_for_status()
            expect(page.locator("body")).to_have_text(
                "You are signed out. Reload the page to sign in."
            )
            page.close()
        finally:
            proxy.terminate()
            proxy.wait()


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
