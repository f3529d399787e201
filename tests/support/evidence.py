"""A small dataflow graph and its evidence, written by hand, for testing blame stage by stage."""

import numpy as np

from layerdiff_analysis.align.blocks import Block, Term
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.align.hypotheses import Hypothesis
from layerdiff_analysis.align.matching import Match
from layerdiff_analysis.blame.attribute.suspects import BlameInput, assign_blame
from layerdiff_analysis.blame.detect.detector import Detector
from layerdiff_analysis.blame.evidence import SAMPLE, Evidence
from layerdiff_analysis.blame.floors import UserLimits
from layerdiff_analysis.blame.noise import FALSE_ALARM_RATE, NOISE
from layerdiff_analysis.blame.observe.sums import Sums
from layerdiff_analysis.blame.predict.expected import Expected
from layerdiff_analysis.blame.predict.predictor import Predictor
from layerdiff_analysis.read.sites import CallInfo, CallKey, TensorSite
from layerdiff_core.records import Segment, TensorSpec

ROWS, WIDTH, ROUNDOFF = 64, 256, 2.0**-8


class Graph:
    """Each node is the output of one leaf module. Rows have an RMS of 1 by default."""

    def __init__(self, rows=ROWS, decode=0):
        self.tokens = np.zeros(rows, SAMPLE)
        self.tokens["name"] = self.tokens["position"] = np.arange(rows)
        self.tokens["causal"] = self.tokens["fair"] = True
        self.tokens["decode"][rows - decode :] = True
        self.nodes, self._values = [], []
        self._root = CallInfo(CallKey("Model", "module", "", (), 0), "", "Model", None, "")

    def add(self, path, kind, sources, error, size=1.0, peak=3.0, log_ratio=0.0, marks=0, **traits):
        """With no kind, it is an input from outside."""
        call = CallInfo(CallKey("Model", "module", path, (), 0), path, "Layer", self._root, path)
        spec = TensorSpec("bfloat16", (len(self.tokens), WIDTH), 1, (Segment(WIDTH),), 0)
        site = TensorSite(len(self.nodes), call, bool(kind), "0", bool(kind), spec, len(self.nodes))
        terms = (Term(0, site.id, WIDTH),)
        match = Match(Hypothesis("same", (site,), (site,)), "", (Block(terms, terms, WIDTH),), ())
        plain = {
            "unit_roundoff": ROUNDOFF,
            "roundoff_per_position": 0.0,
            "uncompared_modules": 0,
            "is_router": False,
            "code_kind": kind or "opaque",
            "score_scale": 1.0,
            "weight_gain": 0.0,
        }
        node = MatchedTensor(site, match, call if kind else None, sources, **plain | traits)
        self.nodes.append(node)
        self._values.append(
            {
                "error": error,
                "own": error,
                "size": size,
                "peak": peak,
                "log_ratio": log_ratio,
                "marks": marks,
            }
        )
        return node

    def given(self, error, **values):
        """A tensor whose error is not judged, only handed on."""
        node = self.add(f"input{len(self.nodes)}", None, [], error, **values)
        self._values[-1]["own"] = np.nan
        return node

    def expected(self, model=NOISE):
        evidence = Evidence.blank(len(self.nodes), self.tokens)
        for at, values in enumerate(self._values):
            for name, value in values.items():
                getattr(evidence, name)[at] = value
        Predictor(model).predict(evidence, {n: at for at, n in enumerate(self.nodes)}, self.nodes)
        return Expected(self.nodes, evidence, model)

    def score(self, node, after_fault=False, model=NOISE):
        return Detector(self.expected(model)).score(node, after_fault)

    def blame(self, limits=None):
        expected, limits = self.expected(), UserLimits(limits or {})
        given = BlameInput(
            self.nodes, expected.evidence, [], False, Sums(), set(), None, limits,
            FALSE_ALARM_RATE, None,
        )  # fmt: skip
        return assign_blame(given, expected)


def rows(usual, odd=0, at=slice(0)):
    """One value for each row."""
    values = np.full(ROWS, usual, np.float32)
    values[at] = odd
    return values
