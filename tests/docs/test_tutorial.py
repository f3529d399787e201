import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


@pytest.mark.slow
def test_the_tutorial_ends_at_the_faulty_line(tmp_path):
    text = PAGE.read_text("utf-8")
    (script,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (tmp_path / "generate.py").write_text(script)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    recorded, compared, isolated = (
        subprocess.run(["sh", "-ec", block], cwd=tmp_path, env=env, capture_output=True, text=True)
        for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    )
    assert recorded.returncode == 0, recorded.stderr
    assert (compared.returncode, isolated.returncode) == (1, 1), isolated.stderr
    first, second = (" ".join(each.stdout.split()) for each in (compared, isolated))
    assert "starting at model.layers.0.self_attn" in first and "not be judged" in first, first
    named = re.findall(r"^\s*(model\.\S+)$", compared.stdout, re.MULTILINE)
    assert named and all(module.endswith(".self_attn") for module in named), compared.stdout
    assert "every self_attn adds error: 30 modules" in second and "RoPE" in second, second
