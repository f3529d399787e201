"""The `layerdiff_golden` fixture. pytest loads this in every project, so it imports little."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from torch.nn import Module

    from layerdiff_core.models.report import CompareOptions, Report

_UPDATE = "--layerdiff-update"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("layerdiff").addoption(
        _UPDATE, action="store_true", help="write layerdiff's golden files, and check none"
    )


@pytest.fixture
def layerdiff_golden(request: pytest.FixtureRequest) -> "Golden":
    """`with layerdiff_golden(model):` records the block, and checks it against a golden file."""
    return Golden(request.path, request.node.nodeid, request.config.getoption(_UPDATE))


class Golden:
    def __init__(self, test_file: Path, test_id: str, updates: bool) -> None:
        self._folder = test_file.parent / "golden" / test_file.stem
        self._test, self._updates, self._uses = test_id.partition("::")[2], updates, 0
        self.report: Report | None = None  # of the last check

    @contextmanager
    def __call__(
        self,
        model: "Module",
        path: str | Path | None = None,
        *,
        max_size: str = "1MB",
        options: "CompareOptions | None" = None,
        **gates: float,
    ) -> Iterator[None]:
        """`gates` are such as `max_kl=0.01`. Several tests may share a `path`."""
        __tracebackhide__ = True
        from layerdiff.recorder.private_run import private_run, private_variables
        from layerdiff_client.scratch import scratch_store
        from layerdiff_core import render
        from layerdiff_core.config.typed_text import parse_size
        from layerdiff_core.models.gates import Gates
        from layerdiff_core.models.prompts import without_prompts
        from layerdiff_core.models.report import CompareOptions
        from layerdiff_core.models.verdict import PASSES

        golden, size = Path(path) if path else self._own_path(), parse_size(max_size)
        options = options or CompareOptions()
        options = options.model_copy(update={"gates": Gates(**gates).over(options.gates)})
        if not (self._updates or golden.exists()):
            pytest.fail(f"There is no golden file {golden}. Write it with {_UPDATE}.", False)
        with scratch_store() as store:
            name = "golden" if self._updates else "this test"
            variables = private_variables(store.folder, name, PROJECT=None)
            del variables["LAYERDIFF_PRIVACY_KEY"]  # the golden file is hashed, so hash this too
            with private_run(model, variables):
                yield
            if not store.runs():
                pytest.fail("The block did not run the model, so nothing was recorded.", False)
            if self._updates:
                store.export(name, golden, max_size=size)
                return
            recorded = store.run(name).id
            self.report = store.compare(store.take_file(golden), recorded, options=options)
        if self.report.verdict not in PASSES:
            advice = f"If the change is meant, rewrite {golden} with {_UPDATE}."
            pytest.fail(f"{render.text(without_prompts(self.report))}\n{advice}", False)

    def _own_path(self) -> Path:
        self._uses += 1
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", self._test).strip("_")[:100]
        if stem != self._test:  # two tests' names must not fall together
            stem += "-" + hashlib.sha256(self._test.encode()).hexdigest()[:6]
        return self._folder / f"{stem}{f'-{self._uses}' * (self._uses > 1)}.ldrun"
