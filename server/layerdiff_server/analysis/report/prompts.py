"""Whether the runs were sent the same requests and, if not, how those differ."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import Rows
from layerdiff_server.analysis.align.alignment import Alignment
from layerdiff_server.analysis.read.run_index import RunIndex

_NOT_TEXT = int(TokenFlag.PADDING | TokenFlag.ANONYMOUS | TokenFlag.HASHED)
_NOT_CAUSAL = int(TokenFlag.ANONYMOUS | TokenFlag.BIDIRECTIONAL)
_MOST_PROMPTS = 64
_LEAST_RUN, _LONGEST_RUN = 4, 16  # of ids, by which a prompt is recognized in another place
_MOST_EXTRA = 2


class Prompts:
    def __init__(self, alignment: Alignment) -> None:
        self._runs = {"baseline": alignment.baseline, "candidate": alignment.candidate}
        self._names = {
            side: np.unique(
                np.concatenate(
                    [ref.tokens["name"] for ref in run.passes] or [np.zeros(0, np.uint64)]
                )
            )
            for side, run in self._runs.items()
        }
        theirs, ours = self._names.values()
        self._shared = np.intersect1d(theirs, ours, assume_unique=True)
        self._equal = len(self._shared) == max(map(len, self._names.values()))

    def why_no_pass(self) -> str | None:
        if self._equal:
            return None
        if moved := self.misplaced():
            return moved
        if not any(self._shares_a_request(run) for run in self._runs.values()):
            longest = max(self._shared_lengths(), default=0)
            start = "the first" if longest == 1 else f"the first {longest}"
            return (
                f"the runs share no request: their prompts have no shared tokens but {start}, and "
                f"part at position {longest}. Send both the same input"
            )
        return None

    def misplaced(self) -> str | None:
        """A prompt of one run that the other has too, but after other tokens."""
        for side, other in (("baseline", "candidate"), ("candidate", "baseline")):
            theirs = list(self._unshared(self._runs[other]))
            for prompt in self._unshared(self._runs[side]):
                ids = prompt["id"][:_LONGEST_RUN]
                for longer in (
                    theirs if len(ids) >= _LEAST_RUN and not prompt["position"][0] else ()
                ):
                    if len(longer) <= len(ids):
                        continue
                    found = (sliding_window_view(longer["id"], len(ids)) == ids).all(axis=1)
                    for at in np.flatnonzero(found & (longer["position"][: len(found)] > 0))[:1]:
                        if words := self._told(other, longer, int(at), prompt):
                            return words
        return None

    def _told(self, side: str, longer: Rows, at: int, prompt: Rows) -> str | None:
        position = int(longer["position"][at])
        if position == at <= _MOST_EXTRA:
            extra = ", ".join(map(str, longer["id"][:at].tolist()))
            tokens = "an extra first token" if at == 1 else f"{at} extra first tokens"
            return f"the {side}'s prompt has {tokens} (id {extra}). Tokenize both alike"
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

    def _shares_a_request(self, run: RunIndex) -> bool:
        """Whether the other run has the last token of one of its prompts."""
        ends, continued = [], []
        for sequence in _sequences(run):
            if sequence["flags"][0] & int(TokenFlag.BIDIRECTIONAL):
                return True
            if sequence["flags"][0] & _NOT_CAUSAL:
                continue
            ends.append(sequence["name"][-1])
            if not sequence["flags"][0] & int(TokenFlag.DECODE):  # the next chunk of a prompt
                continued.append(sequence["previous"][0])
        return not ends or bool(np.isin(np.setdiff1d(ends, continued), self._shared).any())

    def _shared_lengths(self) -> Iterator[int]:
        for ref in self._runs["candidate"].passes:
            shared = np.isin(ref.tokens["name"], self._shared) & (ref.tokens["name"] != 0)
            yield int(ref.tokens["position"][shared].max(initial=-1)) + 1


def _sequences(run: RunIndex) -> Iterator[Rows]:
    for ref in run.passes:
        tokens = ref.tokens[ref.tokens["flags"] & int(TokenFlag.PADDING) == 0]
        kinds = (tokens["flags"] & _NOT_CAUSAL).astype(np.int64)
        edges = np.flatnonzero(np.diff(tokens["sequence"].astype(np.int64)) | np.diff(kinds)) + 1
        yield from (part for part in np.split(tokens, edges) if len(part))
