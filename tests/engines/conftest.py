import functools
import sys

import pytest

from tests.engines.serving import HERE, VENVS, passes_of, run_to_end
from tests.support.requirements import missing


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("engines") / "store"


@pytest.fixture(scope="session")
def zoo_ids(store):
    """Records the zoo's float32 run as "zoo", and returns the tokens that it fed."""
    run_to_end([sys.executable, HERE.parent / "zoo" / "run.py"], store, "zoo")
    return [
        token for recorded in passes_of(store, "zoo") for token in recorded.tokens["id"].tolist()
    ]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a random checkpoint of a family in `tiny.py`."""
    from tests.engines.tiny import save_tiny

    return functools.cache(lambda family: save_tiny(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_model(tiny):
    return tiny("llama")


@pytest.fixture(scope="session", params=VENVS or [None], ids=lambda venv: getattr(venv, "name", ""))
def venv(request):
    """Each environment in VLLM_VENVS."""
    if request.param is None:
        missing("vLLM", "Run tests/engines/install-vllm VENV, and set VLLM_VENVS=VENV.")
    return request.param
