import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from layerdiff import check_ops, compare_tensors, perturb, shadow
from tests.checks.tiny_models import decode, flagged
from tests.zoo.faults import FAULTS

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The harbour town woke slowly. Fishing boats came in before dawn, and by seven the market"


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()


@pytest.fixture(scope="module")
def serve():
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    return lambda model: decode(model, ids, prompt=ids.shape[1] - 1)


@pytest.mark.parametrize(
    "make",
    [lambda m: shadow(m, "*"), lambda m: check_ops(), lambda m: perturb(m, mode="bit_noise")],
    ids=["shadow", "check_ops", "perturb"],
)
def test_the_healthy_model_is_left_alone(model, serve, make):
    with make(model) as check:
        logits = serve(model)
    assert check.passed, str(check)
    assert torch.equal(logits, serve(model))


def test_two_faults_are_named_and_replaced(model, serve):
    broken = copy.deepcopy(model)
    culprits = FAULTS["dropped_k_tile"](broken, 7) + FAULTS["wrong_activation"](broken, 20)
    with shadow(broken, "*") as check:
        wrong = serve(broken)
    assert flagged(check) == culprits
    with shadow(broken, culprits, mode="replace"):
        repaired = serve(broken)
    exact = serve(copy.deepcopy(model).float())
    noise = compare_tensors(exact, serve(model)).rel_l2
    assert (
        compare_tensors(exact, repaired).rel_l2 < 1.5 * noise < compare_tensors(exact, wrong).rel_l2
    )
