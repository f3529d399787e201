"""Runs both sides as often as it takes, and stores the result as a comparison."""

import gc
import math
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from layerdiff.recorder.private_run import private_variables
from layerdiff.tools.isolation.bank import Bank
from layerdiff.tools.isolation.causes import is_reason
from layerdiff.tools.isolation.diagnosis import Diagnosis
from layerdiff.tools.isolation.planning import (
    format_notes,
    module_results,
    plan_grafts,
    smoothed_norms,
    unchanged_modules,
    worst_row,
)
from layerdiff.tools.isolation.reproducer import set_limit
from layerdiff.tools.isolation.suspected import Suspected
from layerdiff.tools.isolation.task import (
    BASELINE,
    GRAFTED,
    LOGITS,
    RESULT,
    WEIGHTS,
    Answer,
    Graft,
    IsolationError,
    Task,
)
from layerdiff.tools.replay.plan import chunks_in, plan_replay, whole_sequences
from layerdiff.tools.replay.storing import store_run
from layerdiff_analysis.align.causality import is_causal
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.comparison import Comparison
from layerdiff_analysis.medians import row_medians
from layerdiff_analysis.read.run_index import RunIndex
from layerdiff_analysis.read.source import HeldRun
from layerdiff_analysis.verdict.comparability import OBSTACLES
from layerdiff_analysis.verdict.isolation import plain_reasons
from layerdiff_client.client import Client
from layerdiff_core.events import Goodbye, Grafting
from layerdiff_core.format import spool
from layerdiff_core.format.codec import decode_frame, encode_frame
from layerdiff_core.format.frame import Frame, StreamInfo
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.models.isolation import ModuleResult, Proof, Recommendation
from layerdiff_core.models.report import CompareOptions, Report
from layerdiff_core.models.tags import ASIDE_TAG

# Runs one side's workload, with a task and these variables.
Side = Callable[[Task, dict[str, str | None]], None]

EXPECTATIONS = ("quantization",)
_MOST_REPRODUCERS = 64
_MOST_TRIALS = 4  # each is one more run of the candidate
_HARM_MARGIN = 4.0  # the other modules' harms are estimates, and do not add up
_ROUNDING_MARGIN = 2.0
_SETTINGS: dict[str, str | None] = {"TAGS": ASIDE_TAG}
_SETTINGS |= dict.fromkeys(("FULL", "FULL_ON_NAN", "SHADOW", "CHECK_OPS", "PERTURB"))


class Request(NamedTuple):
    baseline: Side
    candidate: Side
    expect: str | None
    options: CompareOptions
    name: str
    reproducers: Path | None
    progress: Callable[[str], None]


def run_isolation(request: Request, client: Client) -> Report:
    if request.expect not in (None, *EXPECTATIONS):
        raise ValueError(f"expect is {request.expect!r}. It must be None or 'quantization'.")
    with tempfile.TemporaryDirectory(prefix="layerdiff-isolate-") as folder, _frozen_heap():
        runs = _Isolation(request, Path(folder)).runs()
    request.progress("Storing the result")
    baseline, candidate = (store_run(client, run) for run in runs)
    return client.compare(baseline, candidate, noise="", options=request.options)


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """Freeze the heap, since full collections that walk all of torch take a tenth of the time."""
    with ExitStack() as undo:
        if not gc.get_freeze_count():
            undo.callback(gc.unfreeze)
            gc.freeze()
        yield


class _Isolation:
    def __init__(self, request: Request, folder: Path) -> None:
        self._request, self._folder = request, folder
        self._problems: set[str] = set()
        self._grafts: dict[str, Graft] = {}
        self._is_causal = False
        self._smoothed: dict[MatchedTensor, list[str]] = {}  # norms, each with its readers
        self._bank = cache(lambda name: Bank(folder / name))
        self._output_error = cache(self._measure_output)

    def runs(self) -> tuple[HeldRun, HeldRun]:
        """The baseline, and the grafted candidate with all that was found."""
        self._baseline, kept = self._run("Running the baseline", BASELINE, "keep")
        self._is_causal = bool(is_causal(RunIndex(self._baseline).scan()))
        candidate, _ = self._run("Running the candidate", "plain", "watch")
        plain, report = self._compare(candidate)
        _check_comparable(plain, report)
        self._grafts = plan_grafts(plain.alignment.nodes)
        self._found = found = Grafting(
            baseline=self._baseline.info.id,
            tokens=sorted(kept.tokens),
            sites=[],
            output=report.output.model_dump(mode="json") if report.output else None,
        )
        self._unchanged = unchanged_modules(plain.alignment)
        grafted, answer, judged, culprits = self._graft()
        self._smoothed = smoothed_norms(plain.alignment.nodes, found.modules, culprits)
        if self._smoothed:  # graft again, and let those norms' readers see the candidate's rows
            for site in (twin for node in self._smoothed for twin in node.site.twins):
                self._grafts.pop(site.key, None)
            shutil.rmtree(self._folder / GRAFTED)
            grafted, answer, judged, culprits = self._graft()
        # Give each faulty tensor to its culprit, which may be a parent that passed wrong positions.
        for path, fault in judged.faults.items():
            if fault.site.key in self._grafts:
                self._grafts[fault.site.key].owner = path
        found.modules = self._results(answer)
        found.notes += format_notes(answer, found.modules)
        self._score_harm(culprits)
        self._prove(plain, judged, answer, culprits)
        self._repair(judged, answer)
        is_quantized = any(result.accepted for result in found.modules.values())
        found.reasons = plain_reasons(report, is_quantized, kept.tokens_left_out)
        found.is_whole = not kept.tokens_left_out
        if kept.tokens_left_out:
            found.notes.append(
                f"Only the first {len(kept.tokens):,} tokens were grafted, and "
                f"{kept.tokens_left_out:,} were not. Raise LAYERDIFF_FULL_BYTES for more."
            )
        found.notes += sorted(self._problems)
        return self._baseline, _with_event(grafted, found)

    def _graft(self) -> tuple[HeldRun, Answer, Comparison, list[str]]:
        """The grafted run, its answer, its comparison and the culprits."""
        reads_formats = self._request.expect is not None
        grafted, answer = self._run("Grafting", GRAFTED, "graft", reads_formats=reads_formats)
        if not answer.errors:
            raise IsolationError("No tensor could be grafted. Do both sides run the same tokens?")
        if answer.merged_layers:
            raise IsolationError(
                f"The quantized layers in {min(answer.merged_layers) or 'the root module'} have "
                "lost their names or were fused, so their formats cannot be judged. Quantize a "
                "file that optimum or `torch.onnx.export(..., dynamo=False)` wrote, or judge the "
                "output with a gate such as --min-cosine."
            )
        # The readers of a smoothed norm are judged together with it, so they inherit nothing.
        self._found.sites = [*answer.errors, *(node.site.key for node in self._smoothed)]
        self._found.modules = self._results(answer)
        judged, verdict = self._compare(_with_event(grafted, self._found))
        return grafted, answer, judged, [culprit.module for culprit in verdict.culprits]

    def _results(self, answer: Answer) -> dict[str, ModuleResult]:
        results = module_results(self._grafts, answer, self._unchanged)
        for node, readers in self._smoothed.items():
            is_right = any(path in results and results[path].accepted for path in readers)
            results[node.site.call.label] = ModuleResult(accepted=is_right)
        return results

    def _repair(self, judged: Comparison, grafted: Answer) -> None:
        """Where the error's shape gave no reason, undo each difference and measure again."""
        modules = self._found.modules
        open_cases = {
            path: node
            for path, node in judged.faults.items()
            if node.owner and node.site.key in grafted.errors and path in modules
            if not any(map(is_reason, modules[path].causes))
        }
        owners = {path: node.owner for path, node in open_cases.items() if node.owner}
        suspected = Suspected(judged.alignment, owners)
        for number, trial in enumerate(suspected.trials[:_MOST_TRIALS]):
            if not (repairs := [repair for repair in trial if repair.culprit in open_cases]):
                continue
            try:
                if repairs[0].kind == "weights":
                    self._run("Reading the baseline's weights", WEIGHTS, "weights", repairs=repairs)
                what = "weights" if repairs[0].kind == "weights" else repairs[0].name
                stage = f"Trying the baseline's {what}"
                _, answer = self._run(stage, f"repair {number}", "repair", repairs=repairs)
            except Exception as error:  # the model need not run with another's settings
                pass_on_interrupt(error)
                continue
            for path in dict.fromkeys(repair.culprit for repair in repairs):
                key, own = open_cases[path].site.key, [r for r in repairs if r.culprit == path]
                errors = grafted.errors[key][0], answer.errors.get(key, (math.inf,))[0]
                if errors[0] and (cause := suspected.cause(own, answer, *errors)):
                    modules[path].causes = [cause]
                    del open_cases[path]

    def _score_harm(self, culprits: list[str]) -> None:
        modules = self._found.modules
        if not len(self._bank(BASELINE).names(LOGITS)):
            self._problems.add("The model returns no logits, so no harm was scored.")
            return
        harms: dict[str, float] | None = {}
        if any(result.own_error for result in modules.values()):
            # The baseline's weights do not fit the input that a smoothed norm gives.
            left_out = {*culprits, *(path for own in self._smoothed.values() for path in own)}
            choices = [
                p for p, m in modules.items() if m.accepted and m.own_error and p not in left_out
            ]
            _, answer = self._run(
                "Scoring harm",
                "harm",
                "harm",
                sequences=self._sequences(),
                choices=choices,
                culprits=dict.fromkeys(culprits, 0),
            )
            harms = answer.harm or None
            if answer.restored:
                self._recommend(answer.restored)
        for path, result in modules.items() if harms is not None else ():
            result.harm = (harms or {}).get(path, 0.0)

    def _recommend(self, paths: list[str]) -> None:
        _, answer = self._run("Trying high precision", "restored", "restore", choices=paths)
        restored = answer.restored
        before, after = self._output_error("plain")[0], self._output_error("restored")[0]
        if restored and before is not None and after is not None:
            paths = [path for path in paths if path in restored]
            self._found.recommendation = Recommendation(
                modules=paths, rules=",".join(paths), kl_before=before, kl_after=after
            )

    def _prove(
        self, plain: Comparison, judged: Comparison, grafted: Answer, culprits: list[str]
    ) -> None:
        worst = {path: worst_row(self._grafts, grafted, path) for path in culprits}
        before = after = self._output_error("plain")
        answer = Answer()
        if culprits:
            names = {
                path: worst[path][1] * (n < _MOST_REPRODUCERS) for n, path in enumerate(culprits)
            }
            stage, saved_in = "Replacing the culprits alone", self._request.reproducers
            _, answer = self._run(stage, "proof", "prove", culprits=names, reproducers=saved_in)
            after = self._output_error("proof")
        modules = self._found.modules
        others = sum(each.harm or 0 for path, each in modules.items() if path not in culprits)
        rounding = float(
            np.linalg.norm(np.nan_to_num(row_medians(plain.expected().evidence.floor)))
        )
        if after[0] is None or not others:
            # With no harms to add up, the accepted modules' errors count as rounding does.
            rounding = math.hypot(
                rounding, *(m.own_error or 0 for m in modules.values() if m.accepted)
            )
        is_noise = after[1] is None or after[1] <= _ROUNDING_MARGIN * rounding
        self._found.proof = Proof(
            kl_before=before[0],
            kl_after=after[0],
            rel_l2_before=before[1],
            rel_l2_after=after[1],
            unexplained=not (
                is_noise or (after[0] is not None and after[0] <= _HARM_MARGIN * others)
            ),
        )
        self._request.progress("Testing causes")
        banks = self._bank(BASELINE), self._bank(GRAFTED), self._bank("proof")
        diagnosis = Diagnosis(judged.alignment, judged.expected().evidence, self._grafts, banks)
        for path in culprits:
            result, folder = modules.setdefault(path, ModuleResult()), answer.reproducers.get(path)
            if node := judged.faults.get(path):
                result.causes = diagnosis.causes(node, folder)
            if folder and node:
                # Halfway, in the logarithm, between rounding and the fault.
                floor = max(2 * node.unit_roundoff, result.format_error or 0)
                set_limit(folder, math.sqrt(floor * max(min(worst[path][0], 1), floor)))
                result.reproducer = str(folder)

    def _run(self, stage: str, name: str, mode: str, **fields: object) -> tuple[HeldRun, Answer]:
        """Run the side that does this mode. `name`, `mode` and `fields` make its `Task`."""
        own = {"name": name, "mode": mode, "folder": self._folder, "grafts": self._grafts}
        task = Task.model_validate(own | {"is_causal": self._is_causal} | fields)
        request = self._request
        request.progress(stage)
        side = "baseline" if task.mode in ("keep", "harm", "weights") else "candidate"
        task.own_folder.mkdir()
        variables = private_variables(task.own_folder, f"{request.name}-{side}", **_SETTINGS)
        getattr(request, side)(task, variables)
        frames = [path.read_bytes() for path in spool.spooled_frames(task.own_folder)]
        answer = Answer()
        for path in task.own_folder.glob("*.json"):
            answer.join(Answer.model_validate_json(path.read_bytes()))
        if not frames or not (answer.tokens or task.mode in ("harm", "weights")):
            raise IsolationError(
                f"The {side} ran no torch model that layerdiff could see, and no session from "
                "`record_onnx`. Check that it runs one, and that layerdiff is installed in "
                "its environment."
            )
        self._problems |= answer.problems
        return HeldRun(frames), answer

    def _compare(self, candidate: HeldRun) -> tuple[Comparison, Report]:
        comparison = Comparison(self._baseline, candidate, options=self._request.options)
        return comparison, comparison.finish()

    def _sequences(self) -> list[list[int]]:
        """The baseline's token ids, each sequence whole, as far as they were kept."""
        frames = (decode_frame(self._baseline.read_frame(k)) for k in self._baseline.frame_keys())
        kept = set(self._found.tokens)
        parts = (
            chunk._replace(names=chunk.names[:count], ids=chunk.ids[:count])
            for chunk in chunks_in(frames)
            if (count := sum(name in kept for name in chunk.names))
        )
        plan = plan_replay(list(parts))
        causal = [script for script in plan.scripts if script.causal and not plan.skipped]
        return sorted(list(sequence.ids) for sequence in whole_sequences(causal, ()))

    def _measure_output(self, name: str) -> tuple[float | None, float | None]:
        """The mean KL and the relative L2 error of a run's output, over shared tokens."""
        baseline, other = self._bank(BASELINE), self._bank(name)
        for key in (LOGITS, RESULT):
            names = np.intersect1d(baseline.names(key), other.names(key))
            if len(names):
                expected, got = (bank.rows(key, names)[1].double() for bank in (baseline, other))
                width = min(expected.shape[1], got.shape[1])  # an engine may pad its vocabulary
                expected, got = expected[:, :width], got[:, :width]
                p, q = expected.log_softmax(1), got.log_softmax(1)
                kl = float(torch.where(p > -torch.inf, p.exp() * (p - q), 0).sum(1).mean())
                gaps = torch.where(got == expected, 0, got - expected)
                error = float(gaps.norm() / expected.nan_to_num(0, 0, 0).norm().clamp_min(1e-30))
                return max(kl, 0.0) if key == LOGITS else None, error
        return None, None


def _check_comparable(plain: Comparison, report: Report) -> None:
    runs = plain.alignment.baseline, plain.alignment.candidate
    if any(stream.world_size > 1 for run in runs for stream in run.streams.values()):
        raise IsolationError("Shards cannot be grafted. Run each side on one rank.")
    if any(ref.schedule and ref.schedule.graph for run in runs for ref in run.passes):
        raise IsolationError(
            "CUDA graphs cannot be grafted. Turn them off, as with --enforce-eager."
        )
    codes = {reason.code for reason in report.reasons}
    if not report.coverage.tokens_compared or codes & OBSTACLES:
        raise IsolationError(report.summary)
    if codes & {"prompt_misplaced", "no_shared_request"}:
        raise IsolationError(f"The two sides were fed other tokens. {report.summary}")


def _with_event(run: HeldRun, grafting: Grafting) -> HeldRun:
    stream = StreamInfo(id=uuid.uuid4().hex, rank=0, world_size=1)
    last = encode_frame(Frame(run.info, stream, 0, [], [grafting, Goodbye()]))
    return HeldRun([*map(run.read_frame, run.frame_keys()), last])
