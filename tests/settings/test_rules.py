import fnmatch
import random

import pytest

from layerdiff_core.config.globs import Glob, RuleError
from layerdiff_core.config.rules import Rules
from layerdiff_core.config.steps import Steps

MODULES = {
    "": "LlamaForCausalLM",
    "model.layers.3": "LlamaDecoderLayer",
    "model.layers.3.mlp": "LlamaMLP",
    "model.layers.3.self_attn.q_proj": "Linear",
    "model.layers.14.mlp": "LlamaMLP",
    "model.layers.14.mlp.down_proj": "Linear",
    "model.layers.20.mlp.experts.3": "Expert",
    "model.norm": "LlamaRMSNorm",
    "lm_head": "Linear",
}
ROOT, BLOCK3, MLP3, Q3, MLP14, DOWN14, EXPERT20, NORM, HEAD = MODULES


def chosen(text):
    rules = Rules.parse(text)
    return [path for path, cls in MODULES.items() if rules.matches(path, cls)]


SPELLINGS = [
    (["*", "all", "**"], list(MODULES)),
    (["", " , ", "layers:99", "proj", "ayers.3"], []),
    ([DOWN14, "layers.14.mlp.down_proj", "down_proj", "model.layers[14].mlp.*"], [DOWN14]),
    (["*.mlp", "mlp", "LlamaMLP", "class:LlamaMLP", "class: *mlp", "path:mlp"], [MLP3, MLP14]),
    (["*.layers.3-7.*", "layers.[0-9].*", "model.layers.?.*"], [MLP3, Q3]),
    (["layers:3-7", "layer:3", "3-7", "layers 3 - 7", "LAYERS=3..7"], [BLOCK3, MLP3, Q3]),
    (["layers:14-", "layers:14,20", "layers:[14, 20]", "14, 20,"], [MLP14, DOWN14, EXPERT20]),
    (["class:Linear", "Linear", "torch.nn.Linear", "type:nn.Linear"], [Q3, DOWN14, HEAD]),
    (["*.{q,down}_proj", "*_proj", "q_proj down_proj", "q_proj;down_proj"], [Q3, DOWN14]),
    (["layers:3,14 & Linear", "Linear,!lm_head"], [Q3, DOWN14]),
    (["!layers:3,14,20", "*, ! *.layers.*"], [ROOT, NORM, HEAD]),
    (
        ['\ufeff"model.norm, lm_head,"\r\n', "['model.norm', 'lm_head']", "*Norm\nLM_HEAD"],
        [NORM, HEAD],
    ),
    (["*.lm_head"], [HEAD]),
]


@pytest.mark.parametrize(("spellings", "expected"), SPELLINGS)
def test_what_users_type(spellings, expected):
    assert {text: chosen(text) for text in spellings} == dict.fromkeys(spellings, expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("layers:7-3", "Write 3-7"),
        ("layers:x", "not a layer range"),
        ("clas:Linear", "Closest: class:"),
        ("class:", "nothing after"),
        (r"model\.layers\.\d+", "not regular expressions"),
        ("*.{q,k_proj", "unmatched"),
        ("mlp&", "missing"),
        ("a," * 20_000, "characters long"),
    ],
)
def test_a_bad_rule_says_why(text, words):
    with pytest.raises(RuleError, match=words):
        Rules.parse(text)


def test_patterns_that_would_backtrack_for_ever_get_an_answer():
    assert not Rules.parse("*a" * 200 + "b").matches("a" * 1000)
    assert not Rules.parse("{a,aa}" * 200 + "b").matches("a" * 1000)


def test_globs_agree_with_fnmatch():
    rng = random.Random(0)
    matched = 0
    for _ in range(5000):
        pattern = "".join(
            rng.choices(["a", "b", ".", "*", "?", "[ab]", "[!a]"], k=rng.randint(1, 6))
        )
        text = "".join(rng.choices("ab.", k=rng.randint(0, 7)))
        expected = fnmatch.fnmatchcase(text, pattern)
        assert Glob(pattern).matches(text) == expected, (pattern, text)
        matched += expected
    assert matched > 300


PIECES = [
    *"*?[]{}!&,;:=-./%  \"'\\\n\x00\ud800²٣–", "layers", "class", "every", "all", "in",
    "mlp", "0", "1", "14", "9" * 30, "..",
]  # fmt: skip


@pytest.mark.parametrize("kind", [Rules, Steps])
def test_any_text_parses_or_raises_rule_error(kind):
    rng = random.Random(1)
    outcomes = set()
    for _ in range(6000):
        text = "".join(rng.choices(PIECES, k=rng.randint(1, 8)))
        try:
            parsed = kind.parse(text)
        except RuleError:
            outcomes.add("refused")
        else:
            outcomes.add(14 in parsed if kind is Steps else parsed.matches(DOWN14, text))
    assert outcomes == {"refused", True, False}


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["", "all", "*", "0-", "every:1"], list(range(12))),
        (["0,4-6", "\ufeff '0, 4 - 6,'\r", '[0, "4-6",]', "0 4..6", "0;4–6"], [0, 4, 5, 6]),
        (["every:5", "EVERY 5", "1/5", "1 in 5", "one in 5", "*/5", "%5", "1in5"], [0, 5, 10]),
        (["9-"], [9, 10, 11]),
        (["3-9/3", "3-9 every 3", "3 to 9 every:3"], [3, 6, 9]),
        (["0-1, every:10"], [0, 1, 10]),
    ],
)
def test_steps(spellings, expected):
    for text in spellings:
        assert [step for step in range(12) if step in Steps.parse(text)] == expected, text


@pytest.mark.parametrize("text", ["9-3", "every:0", "-1", "1.5", "0:10", "3/10", "first"])
def test_steps_that_could_be_misread_are_refused(text):
    with pytest.raises(RuleError, match="Write"):
        Steps.parse(text)
