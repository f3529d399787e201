import re
from pathlib import Path

import pytest

from layerdiff import analysis_results, register_reference


@pytest.mark.parametrize("page", ["checks.md", "exact-metrics.md"])
def test_the_examples_run(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    examples, names = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {}
    for example in examples:
        exec(example, names)
    register_reference("_C::silu_and_mul", None)
    assert names["check"].passed if "check" in names else analysis_results(clear=True)
