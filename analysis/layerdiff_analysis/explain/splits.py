"""Where decoding parted ways: the same prefix, followed by another token in each run."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from layerdiff_analysis.align.occurrences import Occurrences
from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.read.run_index import PassRef, RunIndex
from layerdiff_core.models.report import Split
from layerdiff_core.numerics.rounding import FLOAT32_ROUNDOFF
from layerdiff_core.records import ContextValue, TokenFlag

_MOST_SPLITS = 20
_GREEDY_STEPS = 24  # a sampler seldom takes the top token half as often in a row
_TIE_STEPS = 8  # healthy logits err by a few rounding steps of the largest one
_AFTER_FLIP = 4  # and by this much more where the token attends to a rerouted one
_USUAL_LOGIT = 20.0  # the size of a top logit, where none was kept
_DECODE, _GREEDY = int(TokenFlag.DECODE), int(TokenFlag.GREEDY)
_KNOWN = int(TokenFlag.GREEDY | TokenFlag.SAMPLED)

Logits = dict[int, float]  # the top entries, by token id


def generation_settings(run: RunIndex) -> dict[str, ContextValue]:
    """Those of the run's first request."""
    return {
        key.removeprefix("generation."): value
        for key, value in run.environment.items()
        if key.startswith("generation.")
    }


class _Token(NamedTuple):
    name: int
    previous: int
    id: int
    position: int
    flags: int
    logprob: float
    is_chosen: bool  # it was fed after the pass of the token before it had ended
    copies: int  # how often its model had ended a pass with the token before it


class _Decoder:
    """How one run went on from each prefix. Keys are names, with any condition mixed in."""

    def __init__(self, run: RunIndex, occurrences: Occurrences) -> None:
        self._run, self._occurrences = run, occurrences
        self.settings = generation_settings(run)
        self.tokens: dict[int, _Token] = {}
        self.following: dict[int, list[int]] = {}
        salts = _salts(occurrences)
        ends: Counter[tuple[int, int, str]] = Counter()
        for ref in run.passes:
            continued = set(ref.tokens["previous"].tolist())
            listed = zip(ref.tokens.tolist(), ref.logprobs.tolist(), strict=True)
            for (name, previous, token_id, position, sequence, flags), logprob in listed:
                if token_id < 0 or flags & int(TokenFlag.PADDING | TokenFlag.BIDIRECTIONAL):
                    continue
                salt = salts.get((ref, sequence)) if len(ref.conditions) else 0
                if salt is None:
                    continue
                key, stem, is_last = name ^ salt, previous ^ salt, name not in continued
                copies = ends[stem, ref.rank, ref.root]
                is_chosen = bool(flags & _DECODE or (is_last and copies))
                known = self.tokens.get(key)
                if known is None and previous:
                    self.following.setdefault(stem, []).append(key)
                if known is None or (is_chosen and (flags & _GREEDY or not known.is_chosen)):
                    token = _Token(
                        name, stem, token_id, position, flags, logprob, is_chosen, copies
                    )
                    self.tokens[key] = token
                if is_last:
                    ends[key, ref.rank, ref.root] += 1

    def is_greedy(self, token: _Token) -> bool:
        return token.is_chosen and (
            bool(token.flags & _GREEDY) if token.flags & _KNOWN else self._is_greedy_by_default
        )

    def logits(self, stem: int) -> Logits:
        occurrences = self._occurrences.of(stem)
        for ref, slot in (part for occurrence in occurrences for part in occurrence.parts):
            for _, tensor in ref.structure.logits:
                item = self._run.frames.index(ref.frame).frame.passes[ref.index]
                if (row := item.axes[item.layout.tensors[tensor].axis, slot]) >= 0:
                    top = item.top_of(tensor)[row]
                    listed = zip(top["ids"].tolist(), top["values"].tolist(), strict=True)
                    return {token: value for token, value in listed if math.isfinite(value)}
        return {}

    def history(self, stem: int) -> Iterator[_Token]:
        """The tokens of a prefix, from its last one back."""
        for _ in self.tokens:  # bounds the walk, whatever the names are
            if (token := self.tokens.get(stem)) is None:
                return
            yield token
            stem = token.previous

    def penalized(self, logits: Logits, stem: int) -> Logits:
        """The scores after the penalties that the run's settings declare."""
        repetition, presence, frequency = (
            value if isinstance(value := self.settings.get(f"{name}_penalty"), int | float) else 0
            for name in ("repetition", "presence", "frequency")
        )
        history = list(self.history(stem))
        seen = {token.id for token in history}
        made = Counter(token.id for token in history if token.is_chosen)
        scores = {}
        for token_id, score in logits.items():
            if repetition and token_id in seen:
                score = score / repetition if score > 0 else score * repetition
            scores[token_id] = score - presence * (token_id in made) - frequency * made[token_id]
        return scores

    @cached_property
    def _is_greedy_by_default(self) -> bool:
        """For tokens that do not say: by the run's settings, or else by the tokens that it took."""
        if not any(token.flags & _KNOWN for token in self.tokens.values()):
            if (samples := self.settings.get("do_sample")) is not None:
                return not samples and self.settings.get("num_beams", 1) == 1
            if (temperature := self.settings.get("temperature")) is not None:
                return temperature == 0 or self.settings.get("top_k") == 1
        chosen = (t for t in self.tokens.values() if t.is_chosen and not t.flags & _KNOWN)
        took_the_top = [
            logits.get(token.id) == max(logits.values())
            for token in islice(chosen, _GREEDY_STEPS)
            if (logits := self.logits(token.previous))
        ]
        return len(took_the_top) >= _GREEDY_STEPS // 2 and all(took_the_top)


def find_splits(compared: Compared) -> list[Split]:
    theirs, ours = (
        np.concatenate([np.zeros(0, np.uint64), *(ref.tokens["name"] for ref in run.passes)])
        for run in (compared.alignment.baseline, compared.alignment.candidate)
    )
    return [] if np.isin(ours, theirs).all() else _Splits(compared).found()


class _Splits:
    def __init__(self, compared: Compared) -> None:
        alignment, entries = compared.alignment, compared.tokens.entries
        self._baseline = _Decoder(alignment.baseline, alignment.baseline_occurrences)
        self._candidate = _Decoder(alignment.candidate, alignment.candidate_occurrences)
        self._step = max((n.unit_roundoff for n in alignment.nodes), default=FLOAT32_ROUNDOFF)
        self._rerouted = set(entries["name"][entries["rerouted"]].tolist())

    def found(self) -> list[Split]:
        """The first few, led by those at which both runs were greedy and there was no near tie."""
        greedy, others = list[Split](), list[Split]()
        for expected, chosen in self._pairs():
            if self._baseline.is_greedy(expected) and self._candidate.is_greedy(chosen):
                greedy.append(self._split(expected, chosen, is_greedy=True))
            elif len(others) < _MOST_SPLITS:
                others.append(self._split(expected, chosen, is_greedy=False))
        greedy.sort(key=lambda split: bool(split.near_tie))
        return (greedy + others)[:_MOST_SPLITS]

    def _pairs(self) -> Iterator[tuple[_Token, _Token]]:
        """The baseline's token and the candidate's, where one of them was chosen by decoding."""
        theirs, ours = self._baseline, self._candidate
        for key, chosen in ours.tokens.items():
            if key in theirs.tokens or chosen.previous not in theirs.following:
                continue
            others = theirs.following[chosen.previous]
            own = [theirs.tokens[k] for k in others if k not in ours.tokens]
            shared = [k for k in others if k in ours.tokens]
            if shared:
                # One request went on as the baseline did. Only another copy of it can have
                # parted: a token beside it is a draft that was rejected, or a beam.
                copies = max(
                    token.copies for token in (chosen, *map(ours.tokens.__getitem__, shared))
                )
                is_copy = copies > 1 and ours.is_greedy(chosen)
                own = [theirs.tokens[k] for k in shared if is_copy]
                own = list(filter(theirs.is_greedy, own))
            expected = max(own, key=theirs.is_greedy, default=None)
            if expected and (expected.is_chosen or chosen.is_chosen):
                yield expected, chosen

    def _split(self, expected: _Token, chosen: _Token, is_greedy: bool) -> Split:
        stem = chosen.previous
        theirs, ours = self._baseline.logits(stem), self._candidate.logits(stem)
        near_tie = None
        took_the_top = all(
            logits and logits.get(token.id) == max(logits.values())
            for logits, token in ((theirs, expected), (ours, chosen))
        )
        if is_greedy or took_the_top:
            near_tie = self._is_near_tie(expected, chosen, theirs, ours, took_the_top)
        return Split(
            position=chosen.position,
            baseline_token=expected.id,
            candidate_token=chosen.id,
            near_tie=near_tie,
            margin=_margin(theirs, expected, chosen),
            greedy=is_greedy,
        )

    def _is_near_tie(
        self, expected: _Token, chosen: _Token, theirs: Logits, ours: Logits, took_the_top: bool
    ) -> bool:
        """Whether noise in the logits can have changed the order of the two tokens' scores."""
        stem, logits = chosen.previous, theirs or ours
        flips = [token.name in self._rerouted for token in self._candidate.history(stem)]
        if flips and flips[0] and took_the_top:
            return True  # the near tie was in a router, which can move this token's logits far
        tie = _TIE_STEPS * self._step * (_AFTER_FLIP if any(flips) else 1)
        if not logits or (expected.flags | chosen.flags) & int(TokenFlag.HASHED):
            # Tied tokens are about equally likely. The size of the logits is not known.
            size = max(map(abs, logits.values()), default=_USUAL_LOGIT)
            return abs(expected.logprob - chosen.logprob) <= tie * max(size, 1)
        # Equal logits give equal choices, unless two scores are exactly equal.
        tie *= max(abs(logits.get(expected.id, 0)), 1) * (theirs != ours)
        scorings = [(logits, ours)]
        if self._baseline.settings == self._candidate.settings:
            penalized = self._baseline.penalized
            scorings.append((penalized(logits, stem), penalized(ours, stem)))
        for scores, own_scores in scorings:
            margin, own = (_margin(each, expected, chosen) for each in (scores, own_scores))
            # If the candidate's own scores prefer the baseline's token, noise did not choose.
            if margin is not None and abs(margin) <= tie and (own or 0) <= FLOAT32_ROUNDOFF:
                return True
        return False


def _margin(scores: Logits, expected: _Token, chosen: _Token) -> float | None:
    is_known = expected.id in scores and chosen.id in scores
    return scores[expected.id] - scores[chosen.id] if is_known else None


def _salts(occurrences: Occurrences) -> dict[tuple[PassRef, int], int]:
    """What the condition of each sequence, such as its image, mixes into its tokens' names."""
    if not any(len(ref.conditions) for ref in occurrences.refs):
        return {}
    copies = occurrences.listed(range(len(occurrences.table)))
    return {
        (ref, int(ref.tokens["sequence"][slot])): copy.prefix_hash ^ int(ref.tokens["name"][slot])
        for copy in copies
        for ref, slot in copy.parts
        if len(ref.conditions)
    }
