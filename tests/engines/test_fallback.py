import sys

from layerdiff_core.naming import chain_names, seed_name
from tests.engines.serving import HERE, passes_of, run_to_end


def test_an_unknown_vllm_is_recorded_by_positions_with_a_warning(store):
    stderr = run_to_end([sys.executable, HERE / "unknown_vllm.py"], store, "future")
    assert stderr.count("is not laid out as expected (its model runner was not found)") == 1
    [recorded] = passes_of(store, "future")
    assert recorded.tokens["name"][1:].tolist() == chain_names(seed_name(), [5, 6, 7])
    assert recorded.tokens["position"].tolist() == [30, 0, 1, 2]
