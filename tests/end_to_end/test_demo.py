import os
import re
import subprocess
import sys

import httpx
import pytest


@pytest.mark.slow
def test_with_no_model_to_download_the_demo_says_so_and_leaves_the_dashboard_up(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "layerdiff_client", "demo", "--port", "0"]
    printed = ""
    with subprocess.Popen(
        command, env=os.environ | offline, stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            for line in demo.stdout:
                printed += line
                if "Ctrl-C" in line:
                    break
            assert "could not be downloaded" in printed
            assert "model.layers.14.mlp.up_proj adds error" in printed
            link = re.search(r"http://127\.0\.0\.1\S+", printed)[0]
            with httpx.Client(follow_redirects=True, trust_env=False) as browser:
                page = browser.get(link)
            assert (page.status_code, page.url.path) == (200, "/compare")
        finally:
            demo.terminate()
    assert demo.returncode == 0
