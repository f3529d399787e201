"""Holds what the API returned against what was recorded: prompts, greedy tokens and log p."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from layerdiff.tools.check.conditions import Conditions
from layerdiff.tools.check.served import Exchange, Logits, Row, Served
from layerdiff_analysis.verdict.decision import doubt, fault
from layerdiff_core.models.prompts import token_ids
from layerdiff_core.models.verdict import Reason
from layerdiff_core.numerics.rounding import unit_roundoff
from layerdiff_core.render.numbers import counted

_LOGPROB_TOLERANCE = 2e-3  # nats, beside the rounding of the logits' dtype
_LOWEST_LOGPROB = -9000  # APIs clamp log 0
_SHOWN_IDS = 3
_HEADLINES = {
    "prompt_tokens": "The engine did not feed the tokens that the checkpoint gives",
    "greedy_token": "The sampler did not pick the largest logit",
    "returned_text": "The API did not return the text of the tokens that were picked",
    "logprob": "The API's log-probabilities are not those of the logits",
}


class Mismatch(NamedTuple):
    code: str
    exchange: Exchange
    position: int
    detail: str
    row: Row | None = None


class Answers:
    def __init__(self, exchanges: list[Exchange], tokenizer: Any, generation: Any) -> None:
        self._tokenizer, self._exchanges = tokenizer, exchanges
        # Some engines apply these settings of the checkpoint, whatever a request says.
        self._penalizes = getattr(generation, "repetition_penalty", None) not in (None, 1.0)
        self._penalizes |= bool(getattr(generation, "no_repeat_ngram_size", None))
        lists = (
            getattr(generation, key, None) for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        self._suppressed = {token for tokens in lists for token in tokens or ()}
        stops = getattr(generation, "eos_token_id", None)
        self._stops = {*tokenizer.all_special_ids, *(stops if isinstance(stops, list) else [stops])}
        self._picks: list[Row] = []  # the rows whose logits chose a token
        self._logprobs = 0
        recorded = [each for each in exchanges if each.served]
        self._mismatches = [found for each in recorded for found in self._check(each)]

    def faults(self, conditions: Conditions) -> Iterator[tuple[Reason, list[Mismatch]]]:
        for code, headline in _HEADLINES.items():
            if not (found := [each for each in self._mismatches if each.code == code]):
                continue
            wrong = [each.row for each in found if each.row]
            need = conditions.needed(list(set(self._picks) - set(wrong)), wrong)
            first = min(found, key=lambda each: each.exchange.cost)
            count = len({each.exchange for each in found})
            message = (
                f"{headline}, in {count:,} of {len(self._exchanges):,} requests. At position "
                f"{first.position:,} of one, {first.detail}. {need.trigger if need else ''}"
            )
            facts: dict[str, Any] = {"requests": count, "condition": need and need.name}
            yield fault(code, message.strip(), position=first.position, **facts), found

    def doubts(self) -> Iterator[Reason]:
        if lost := sum(not each.served for each in self._exchanges):
            yield doubt(
                "requests_unrecorded",
                f"{lost:,} of the check's {len(self._exchanges):,} requests are not in the "
                "recording. If several replicas answer at this address, check each one alone.",
                requests=lost,
            )
        elif not self._picks and not self._mismatches:
            yield doubt(
                "sampler_unchecked",
                "No logits were recorded, so the engine's answers were not checked. "
                "`layerdiff doctor` explains why.",
            )

    @property
    def note(self) -> str:
        logprobs = f"{self._logprobs:,} of their log-probabilities"
        return (
            f"{counted(len(self._picks), 'greedy token')} and "
            f"{logprobs if self._logprobs else 'no log-probabilities, since the API gave none,'} "
            "were held against the recorded logits."
        )

    def _check(self, exchange: Exchange) -> Iterator[Mismatch]:
        served = max(exchange.served, key=lambda each: len(each.logits))
        expected, answer = exchange.ids, exchange.answer
        fed = served.ids[: len(expected)]
        if fed != expected[: len(fed)] or (len(fed) < len(expected) and _has_decoded(served)):
            yield self._misread(exchange, served)
            return
        # A token that the engine added to the prompt's end is fed with it, before any logits.
        last = next((s for s in served.steps if s.start + s.tokens >= len(expected)), None)
        if last and last.start + last.tokens > len(expected) and not last.is_decode:
            yield self._misread(exchange, served)
            return
        count = answer.tokens or len(served.ids) - len(expected)
        picked: list[int] = []
        logprobs = answer.logprobs
        for position in range(len(expected), len(expected) + count):
            if (logits := served.logits.get(position - 1)) is None:
                return
            if not np.isfinite(logits.top["logsumexp"]):  # the module that made it is a culprit
                return
            best = int(logits.top["ids"][0])
            # The last token is never fed, so only the answer's text shows it.
            is_fed = position < len(served.ids) and (len(picked) < count - 1 or not answer.tokens)
            token = served.ids[position] if is_fed else self._last_token(exchange, picked, logits)
            self._picks.append(row := Row(served, logits.step, position - 1))
            picked.append(token)
            if _gap(logits, token) > 0 and not self._may_avoid(best, served.ids[:position]):
                detail = (
                    f"it took a token {token_ids([token])} over a likelier one {token_ids([best])}"
                )
                yield Mismatch("greedy_token", exchange, position, detail, row)
                logprobs = []  # the sampler saw other logits, so these say nothing more
            elif wrong := self._wrong_logprob(logprobs[len(picked) - 1 :], logits, token):
                yield Mismatch("logprob", exchange, position, wrong, row)
        if answer.tokens and not self._reads_as(picked, answer.text):
            detail = f"the answer should read as its tokens {token_ids(picked)}"
            yield Mismatch("returned_text", exchange, len(expected), detail)

    def _misread(self, exchange: Exchange, served: Served) -> Mismatch:
        expected, fed = exchange.ids, served.ids
        pairs = enumerate(zip(expected, fed, strict=False))
        at = next((n for n, (a, b) in pairs if a != b), min(len(expected), len(fed)))
        maker = "chat template" if exchange.request.is_chat else "tokenizer"
        start = getattr(self._tokenizer, "bos_token_id", None)
        theirs, ours = (token_ids(ids[at : at + _SHOWN_IDS]) for ids in (fed, expected))
        detail = f"it fed other tokens {theirs} than the {maker} gives {ours}"
        if fed[:2] == [start, start] != expected[:2]:
            detail = f"the start token {token_ids(fed[:1])} is doubled"
        elif at == 0 and fed[0] == start:
            detail = f"it added a start token {token_ids(fed[:1])}, which the {maker} does not"
        elif at == 0 and expected[0] == start:
            detail = f"it left out the start token {token_ids(expected[:1])}"
        elif at == len(expected):
            detail = f"it added tokens {theirs} after the prompt"
        return Mismatch("prompt_tokens", exchange, at, detail)

    def _last_token(self, exchange: Exchange, picked: list[int], logits: Logits) -> int:
        """The likeliest token that completes the answer's text."""
        ids = [token for token in logits.top["ids"].tolist() if token >= 0]
        fitting = (t for t in ids if self._reads_as([*picked, t], exchange.answer.text))
        return int(next(fitting, ids[0]))

    def _reads_as(self, ids: list[int], text: str | None) -> bool:
        """Engines differ over spaces, special tokens, the stop token and partial characters."""
        if text is None:
            return True
        known = [token for token in ids if token < len(self._tokenizer)]
        for tokens in (known, known[:-1])[: 1 + (ids[-1] in self._stops)]:
            for skip in (True, False):
                own = self._tokenizer.decode(tokens, skip_special_tokens=skip)
                if "\ufffd" in own or "".join(own.split()) == "".join(text.split()):
                    return True
        return False

    def _may_avoid(self, best: int, before: list[int]) -> bool:
        return best in self._suppressed or (self._penalizes and best in before)

    def _wrong_logprob(self, given: list[float | None], logits: Logits, token: int) -> str | None:
        gap = _gap(logits, token)
        if not given or given[0] is None or not np.isfinite(gap):
            return None
        self._logprobs += 1
        peak, total = float(logits.top["values"][0]), float(logits.top["logsumexp"])
        own = peak - gap - total
        tolerance = _LOGPROB_TOLERANCE + 2 * unit_roundoff(logits.dtype) * abs(own)
        if abs(max(given[0], _LOWEST_LOGPROB) - max(own, _LOWEST_LOGPROB)) <= tolerance:
            return None
        return f"it returned {given[0]:.3f}, and the logits give {own:.3f}"


def _gap(logits: Logits, token: int) -> float:
    """How far the token's logit is below the largest. Infinite if it is not among the top."""
    values = logits.top["values"]
    own = values[logits.top["ids"] == token]
    return float(values[0] - own[0]) if len(own) else 0.0 if values[0] == values[-1] else np.inf


def _has_decoded(served: Served) -> bool:
    return any(step.is_decode for step in served.steps)
