"""Which requests the runs share, and which ones should have matched and did not."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.align.occurrences import Occurrences
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.verdict.decision import doubt
from layerdiff_core.models.prompts import token_ids
from layerdiff_core.models.verdict import Reason
from layerdiff_core.records import TOKEN, TokenFlag
from layerdiff_core.render.numbers import counted
from layerdiff_core.rows import Rows

NOT_CAUSAL = int(TokenFlag.ANONYMOUS | TokenFlag.BIDIRECTIONAL)
_NOT_TEXT = int(TokenFlag.PADDING | TokenFlag.ANONYMOUS | TokenFlag.HASHED)
_NO_ID = int(TokenFlag.PADDING | TokenFlag.ANONYMOUS)
_DECODE = int(TokenFlag.DECODE)
_MOST_PROMPTS = 64
_LEAST_RUN, _LONGEST_RUN = 4, 16  # of ids, by which a prompt is recognized in another place
_MOST_EXTRA = 2

Names = NDArray[np.uint64]


class _Side:
    """One run's tokens, whether or not they kept their rows."""

    def __init__(self, run: RunIndex, occurrences: Occurrences) -> None:
        self.run, self.occurrences = run, occurrences
        tokens = np.concatenate([np.zeros(0, TOKEN), *(ref.tokens for ref in run.passes)])
        tokens = tokens[(tokens["flags"] & int(TokenFlag.PADDING) == 0) & (tokens["name"] != 0)]
        self.names, firsts = np.unique(tokens["name"], return_index=True)
        self.tokens: Rows = tokens[np.sort(firsts)]  # each distinct one, in the order they ran
        self.thinned: Names = tokens["name"][tokens["flags"] & int(TokenFlag.THINNED) != 0]

    @cached_property
    def ends(self) -> Names:
        """The last token of each prompt, and each token that was decoded."""
        ends, continued = [np.zeros(0, np.uint64)], [np.zeros(0, np.uint64)]
        for ref in self.run.passes:
            tokens = ref.tokens[ref.tokens["flags"] & _NO_ID == 0]
            groups = 2 * tokens["sequence"].astype(np.int64) + (tokens["flags"] & NOT_CAUSAL != 0)
            ends.append(tokens["name"][np.diff(groups, append=-1) != 0])
            # A prompt's next chunk shows that the chunk before it did not end the prompt.
            firsts = tokens[np.diff(groups, prepend=-1) != 0]
            continued.append(firsts["previous"][firsts["flags"] & _DECODE == 0])
        return np.setdiff1d(np.concatenate(ends), np.concatenate(continued))

    def unmatched(self, other: "_Side") -> Names:
        """The tokens that the other run lacks, or has only with another image or other input."""
        ours = self.occurrences
        unpaired = ours.names(ours.firsts[~np.isin(ours.prefixes, other.occurrences.prefixes)])
        absent = np.setdiff1d(self.names, other.names, assume_unique=True)
        return np.union1d(absent, np.setdiff1d(unpaired, other.thinned))

    def prompts_among(self, names: Names) -> dict[int, int]:
        """The length of each prompt that ends in one of these tokens, by a hash of its ids."""
        hashes: dict[int, int] = {}
        for name, previous, token_id, position, _, _ in self.tokens.tolist():
            hashes[name] = hash((hashes.get(previous, previous) if position else 0, token_id))
        ends = self.tokens[np.isin(self.tokens["name"], np.intersect1d(self.ends, names))]
        ends = ends[(ends["flags"] & _DECODE == 0) & (ends["position"] + 1 >= _LEAST_RUN)]
        return {
            hashes[name]: position + 1 for name, position in ends[["name", "position"]].tolist()
        }


class Requests:
    def __init__(self, alignment: Alignment) -> None:
        self._baseline = _Side(alignment.baseline, alignment.baseline_occurrences)
        self._candidate = _Side(alignment.candidate, alignment.candidate_occurrences)
        self._sides = {"baseline": self._baseline, "candidate": self._candidate}
        self._shared = np.intersect1d(self._baseline.names, self._candidate.names, True)
        self.are_equal = all(len(side.names) == len(self._shared) for side in self._sides.values())

    @property
    def ends(self) -> Names:
        """The shared tokens that end a prompt or a step of either run."""
        return np.intersect1d(np.union1d(self._baseline.ends, self._candidate.ends), self._shared)

    def shares_one(self) -> bool:
        """Whether one run has the whole of a request of the other."""
        if self.are_equal or not all(len(side.ends) for side in self._sides.values()):
            return True
        return bool(len(self.ends))

    def longest_shared(self) -> int:
        tokens = self._candidate.tokens
        return int(tokens["position"][np.isin(tokens["name"], self._shared)].max(initial=-1)) + 1

    def mismatches(self) -> Iterator[Reason]:
        """Requests that both runs were sent, and that were not compared."""
        if not self.are_equal and (moved := self.misplaced()):
            yield doubt("prompt_misplaced", f"A request was not compared: {moved}.")
        theirs = self._baseline.unmatched(self._candidate)
        ours = self._candidate.unmatched(self._baseline) if len(theirs) else theirs
        if not len(ours):
            return
        prompts = self._candidate.prompts_among(ours)
        if both := prompts.keys() & self._baseline.prompts_among(theirs).keys():
            yield doubt(
                "request_unmatched",
                f"{counted(len(both), 'request')} had the same token ids in both runs, and did not "
                "match. An image, an adapter or the cached prefix behind those tokens differs.",
                requests=len(both),
                longest=max(prompts[key] for key in both),
                provisional=True,
            )

    def lacking(self) -> list[int]:
        """The numbers of the baseline's requests whose end the candidate has not reached.

        A request does not count if the candidate decoded another token in it, and went its own way.
        """
        tokens, ours = self._baseline.tokens, self._candidate.tokens
        absent = tokens[np.isin(tokens["name"], self._baseline.unmatched(self._candidate))]
        is_own = (ours["flags"] & _DECODE != 0) & ~np.isin(ours["name"], self._shared)
        parted = set(ours["previous"][is_own].tolist()) - {0}
        for name, previous in absent[["name", "previous"]].tolist():
            if previous in parted:
                parted.add(name)
        lacked = np.array([n for n in absent["name"].tolist() if n not in parted], np.uint64)
        last = tokens["name"][~np.isin(tokens["name"], tokens["previous"])]
        return np.flatnonzero(np.isin(last, lacked)).tolist()

    def misplaced(self) -> str | None:
        """A prompt of one run that the other has too, but after other tokens."""
        for side, other in (("baseline", "candidate"), ("candidate", "baseline")):
            theirs = list(self._unshared(self._sides[other].run))
            for prompt in self._unshared(self._sides[side].run):
                ids = prompt["id"][:_LONGEST_RUN]
                if len(ids) < _LEAST_RUN or prompt["position"][0]:
                    continue
                for longer in (each for each in theirs if len(each) > len(ids)):
                    found = (sliding_window_view(longer["id"], len(ids)) == ids).all(axis=1)
                    for at in np.flatnonzero(found & (longer["position"][: len(found)] > 0))[:1]:
                        if words := self._told(other, longer, int(at), prompt):
                            return words
        return None

    def _told(self, side: str, longer: Rows, at: int, prompt: Rows) -> str | None:
        position = int(longer["position"][at])
        if position == at <= _MOST_EXTRA:
            tokens = "an extra first token" if at == 1 else f"{at} extra first tokens"
            extra = token_ids(longer["id"][:at].tolist())
            return f"the {side}'s prompt has {tokens} {extra}. Tokenize both alike"
        is_whole = np.array_equal(longer["id"][at : at + len(prompt)], prompt["id"])
        if is_whole and np.isin(longer["previous"][at], self._shared):
            return (
                f"the {side} runs one request on from another, at position {position}, so it "
                "matches nothing. If they are packed, give the model their boundaries"
            )
        return None

    def _unshared(self, run: RunIndex) -> Iterator[Rows]:
        """Stretches of text whose last token the other run lacks."""
        texts = (
            each
            for each in _sequences(run)
            if len(each) > 1 and not (each["flags"] & _NOT_TEXT).any()
        )
        lacking = (each for each in texts if not np.isin(each["name"][-1], self._shared))
        return (each for _, each in zip(range(_MOST_PROMPTS), lacking, strict=False))


def _sequences(run: RunIndex) -> Iterator[Rows]:
    for ref in run.passes:
        tokens = ref.tokens[ref.tokens["flags"] & int(TokenFlag.PADDING) == 0]
        kinds = (tokens["flags"] & NOT_CAUSAL).astype(np.int64)
        edges = np.flatnonzero(np.diff(tokens["sequence"].astype(np.int64)) | np.diff(kinds)) + 1
        yield from (part for part in np.split(tokens, edges) if len(part))
