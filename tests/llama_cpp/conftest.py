"""Real llama.cpp programs on tiny models. The quick tests of `layerdiff run` need none."""

import itertools
from functools import cache

import pytest
import torch
import transformers

from tests.llama_cpp.converting import convert, tiny_checkpoint
from tests.llama_cpp.running import builds, server_command, serving
from tests.support import forked
from tests.support.requirements import missing


@pytest.fixture(scope="session")
def programs():
    """The folder of the newest build's programs."""
    if not builds():
        missing("llama.cpp", "Install it from conda-forge, and set LLAMA_CPP_BUILDS to its bin.")
    return builds()[0]


class Models:
    def __init__(self, folder):
        self._folder = folder
        self.checkpoint, self.file = cache(self._checkpoint), cache(self._file)

    def _checkpoint(self, family="llama"):
        return tiny_checkpoint(self._folder / family, family)

    def _file(self, family="llama", dtype="float32", mistake=None):
        path = self._folder / f"{family}-{dtype}-{mistake}.gguf"
        return convert(self.checkpoint(family), path, dtype, mistake)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def stores(tmp_path):
    return (tmp_path / f"run-{number}" for number in itertools.count())


@pytest.fixture
def served(programs, stores):
    """served(file, work, *flags) records `work(server)`, and returns the run and the result."""

    def run(file, work, *flags, build=programs, **variables):
        store = next(stores)
        with serving(server_command(build, file, *flags), store, **variables) as server:
            result = work(server)
        return forked.SpooledRun(store), result

    return run


@pytest.fixture
def reference(stores):
    """Records Hugging Face's model on lists of ids."""

    def run(folder, texts, cls=transformers.AutoModelForCausalLM):
        model = cls.from_pretrained(folder, dtype=torch.float32)
        return forked.record(next(stores), lambda: [model(torch.tensor([ids])) for ids in texts])

    return run
