import pytest

from layerdiff.tools.check.api import Request, _read_whole


@pytest.mark.parametrize(
    ("text", "tokens", "kept"), [("ab", 2, [-1, -2]), ("aé", 2, [-1, -2]), ("aé", 3, [])]
)
def test_a_list_that_leaves_out_partial_characters_is_not_held_to_the_logits(text, tokens, kept):
    choice = {"text": text, "logprobs": {"content": [{"logprob": -1}, {"logprob": -2}]}}
    body = {"choices": [choice], "usage": {"completion_tokens": tokens}}
    [answer] = _read_whole(body, Request(["prompt"], 8))
    assert (answer.logprobs, answer.tokens) == (kept, tokens)
