"""The report of a comparison. One model feeds REST, the terminal, the exports and the page."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue

from layerdiff_core.models.gates import Gates, GateStatus
from layerdiff_core.models.git_state import GitState
from layerdiff_core.models.isolation import Cause, Proof, Recommendation
from layerdiff_core.models.verdict import Reason
from layerdiff_core.models.verdict import Verdict as Verdict

Precision = Literal["exact", "estimate", "bound"]
OperatorClass = Literal["A", "B", "C", "D"]
Grade = Literal["safe", "warn", "fail"]


class ReportModel(BaseModel):
    # Strict JSON: a value with no finite answer, such as the SNR of equal rows, is null.
    model_config = ConfigDict(ser_json_inf_nan="null")


class RunRef(ReportModel):
    id: str
    name: str
    project: str
    git: GitState | None = None


class Culprit(ReportModel):
    """A module that adds error of its own."""

    module: str
    first_position: int | None
    explanation: str
    cls: str = ""
    signs: list[str] = []  # what the explanation rests on: "decode_only", "all_zero", …
    rel_l2: float | None = None  # median over the affected tokens
    gain: float | None = None  # that error over what its inputs and rounding explain
    tokens_affected: int = 0
    suspects: list[str] = []  # uncompared modules just before it, which could be at fault instead
    rank: int | None = None
    trigger: str | None = None  # what its bad rows share, such as the batch size, with counts
    condition: str | None = None  # from `check`: the name of the condition that it needs
    requests: list[str] = []  # the engine's ids of the affected requests, the first 1,000
    request_times: list[float | None] = []  # when each first erred, in Unix seconds
    requests_affected: int = 0
    replicas: list[str] = []  # the processes that served them, where the run has several
    # The rest comes from `isolate`.
    causes: list[Cause] = []  # the patterns that fit, best first; none is "no known pattern"
    reproducer: str | None = None  # a folder, on the machine that ran it


class Finding(ReportModel):
    """One culprit, or the same fault in many layers, as it is told to people."""

    title: str  # such as "model.layers.*.mlp.act_fn (30 layers)"
    modules: list[str]
    explanation: str


class Layer(ReportModel):
    """A module's main output over all compared tokens."""

    module: str
    cls: str = ""
    tokens: int = 0
    identical: bool = False
    rel_l2: float | None
    snr_db: float | None
    cosine: float | None
    angle_deg: float | None = None  # mean over rows
    norm_ratio: float | None = None  # candidate over baseline
    ipd: float | None = None
    max_abs_lower: float | None = None
    max_abs_upper: float | None = None
    median_row_rel_l2: float | None = None
    worst_row_rel_l2: float | None = None
    worst_row_cosine: float | None = None
    noise_rel_l2: float | None = None  # the row error that rounding, or the noise run, explains
    gain: float | None = None  # median over rows; for a culprit, over the rows at fault
    smallest_fault: float | None = None  # the least error on every row that would have been named
    nonfinite_rows: int = 0  # rows whose NaN or Inf the baseline does not share
    zero_rows: int = 0  # all zero in the candidate only
    kl: float | None = None
    js: float | None = None
    topk: float | None = None
    precision: dict[str, Precision] = {}  # by metric
    operator_class: OperatorClass = "D"
    headline: str = "snr_db"  # the metric that the class grades
    grade: Grade | None = None
    own_error: float | None = None  # from `isolate`: what its own code makes from exact inputs
    harm: float | None = None  # from `isolate`: the mean KL that this error alone causes
    accepted: bool = False  # from `isolate`: the expected quantization explains its error
    matched: str = ""  # how the baseline's side was formed, if not by the same name


class Split(ReportModel):
    """Where the two runs' tokens part ways."""

    position: int
    baseline_token: int
    candidate_token: int
    near_tie: bool | None  # None where the logits are unknown or did not choose these tokens
    margin: float | None = None  # between the two tokens' logits, in the baseline
    greedy: bool = False  # both runs chose their token greedily


class Coverage(ReportModel):
    tokens_compared: int = 0  # distinct tokens
    tokens_baseline_only: int = 0
    tokens_candidate_only: int = 0
    tokens_thinned: int = 0
    modules_compared: int = 0
    modules_baseline_only: list[str] = []
    modules_candidate_only: list[str] = []
    modules_unmapped: list[str] = []  # on both sides, but their rows could not be paired
    frames_lost: int = 0
    losses: list[str] = []  # what was dropped and why, in words
    unseen: list[str] = []  # what the agent could not see and the fix, in words
    splits: list[Split] = []


class SequenceRatio(ReportModel):
    """How much likelier the candidate finds one sequence than the baseline does."""

    request: str
    first_position: int
    tokens: int  # the sampled ones if either run decoded them, or else all
    log_ratio: float | None
    ratio: float | None


class OutputEffect(ReportModel):
    """What the difference does to the next-token distribution."""

    module: str
    tokens: int
    tokens_thinned: int = 0  # further positions, whose logits were not kept
    kl_mean: float | None
    kl_max: float | None
    js_mean: float | None
    top1_agreement: float
    topk_overlap: float
    kl_mean_upper: float | None = None  # `kl_mean` with a generous estimate of what it leaves out
    # Of the tokens that really came next.
    logprob_tokens: int = 0
    logprob_tokens_unknown: int = 0  # those among them whose log p one run did not record
    logprob_diff_mean: float | None = None
    logprob_diff_max: float | None = None
    perplexity_baseline: float | None = None
    perplexity_candidate: float | None = None
    sequence_count: int = 0
    sequence_ratio_min: float | None = None
    sequence_ratio_max: float | None = None
    sequences: list[SequenceRatio] = []  # all, or the 1,000 furthest from 1
    precision: dict[str, Precision] = {}


class GateResult(ReportModel):
    gate: str  # a field of `Gates`
    limit: float
    status: GateStatus
    value: float | None = None
    precision: Precision = "exact"
    noise_value: float | None = None  # the same figure for the noise run
    explanation: str


class Difference(ReportModel):
    kind: Literal["environment", "config", "weight", "attribute"]
    key: str
    baseline: JsonValue
    candidate: JsonValue
    note: str = ""


class HealthFinding(ReportModel):
    """Something wrong in one run, seen with no baseline."""

    kind: Literal["nonfinite", "all_zero", "float16_headroom", "float8_headroom"]
    severity: Literal["error", "warning", "info"]
    module: str
    message: str
    step: int | None = None
    position: int | None = None
    rank: int | None = None


class NoiseFloor(ReportModel):
    """What the candidate's error was held against."""

    source: Literal["model", "like_layers", "passed_runs", "noise_run"]
    runs: list[str] = []  # that it was measured on
    false_alarm_rate: float  # for which the limits are set
    smallest_fault: float | None  # the median of `layers[].smallest_fault`
    description: str


class Variation(ReportModel):
    """Modules that gave other bits from the same input, within one run."""

    kind: Literal["batch", "nondeterministic"]  # whether the batch differed too
    modules: list[str]
    rows: int
    of: int  # rows with bit-equal inputs

    @property
    def description(self) -> str:
        what = "Not batch-invariant" if self.kind == "batch" else "Not deterministic"
        return f"{what}: the same input gave other bits in {self.rows:,} of {self.of:,} rows."


class Condition(ReportModel):
    """A state of the engine that a serving bug can hide behind, such as a cache hit."""

    name: str  # such as "batch_of_16"
    tokens: int  # compared tokens that the engine was seen to compute in that state
    description: str = ""
    tokens_wrong: int = 0  # those among them on which the first culprit errs


class Reproduction(ReportModel):
    """The smallest request that showed the fault."""

    description: str
    command: str | None = None  # `curl` lines for a shell; None where prompts are withheld


class Report(ReportModel):
    format: Literal[1] = 1
    verdict: Verdict
    summary: str  # the verdict and its reason, in a sentence or two
    reasons: list[Reason] = []  # what the verdict was decided from
    baseline: RunRef
    candidate: RunRef
    noise: RunRef | None = None
    floor: NoiseFloor | None = None
    culprits: list[Culprit] = []
    findings: list[Finding] = []
    layers: list[Layer] = []  # in order of completion
    coverage: Coverage = Coverage()
    output: OutputEffect | None = None
    noise_output: OutputEffect | None = None  # the noise run against the baseline
    gates: list[GateResult] = []
    inferred_map: dict[str, str] = {}  # in the form of `CompareOptions.module_map`
    is_audit: bool = False  # it needed no baseline
    variations: list[Variation] = []
    proof: Proof | None = None  # these two come from `isolate`
    recommendation: Recommendation | None = None
    conditions: list[Condition] = []  # these two come from `check`
    reproduction: Reproduction | None = None
    differences: list[Difference] = []
    health: list[HealthFinding] = []  # of the candidate
    notes: list[str] = []
    capture_hint: str | None = None  # the setting that keeps the culprits' whole tensors
    isolate_command: str | None = None  # the next step, with the commands that made the runs


class CompareOptions(BaseModel):
    """What a project, or one request, can set for its comparisons."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    limits: dict[str, float] = {}  # rule to the row rel_l2 that those modules may reach
    classes: dict[str, OperatorClass] = {}  # rule to operator class
    # From the candidate's path to the baseline's, or to several. A * carries over.
    module_map: dict[str, str | list[str]] = {}
    gates: Gates = Gates()
    # Compare the copies of each prefix within one run. "bitwise" allows no rounding between them.
    audit: Literal["copies", "bitwise"] | None = None
