"""What a process reports beside its passes."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from layerdiff_core.models.isolation import ModuleResult, Proof, Recommendation
from layerdiff_core.models.verdict import Reason
from layerdiff_core.records import ContextValue

CheckName = Literal["shadow", "check_ops", "perturb"]
CheckStatus = Literal["passed", "failed", "skipped", "error"]

ADAPTER_KEY = "lora."  # with an adapter's name, the environment's key for its path


class EventModel(BaseModel):
    # A failed check may well have measured NaN, and frames are not bound to strict JSON.
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Environment(EventModel):
    """What the process ran on, as flat keys: "torch", "device", "tf32.matmul"."""

    kind: Literal["environment"] = "environment"
    values: dict[str, ContextValue]


BY_PARTS = "parts"  # in place of a fingerprint's hash, where the weight was never loaded whole


class Fingerprint(EventModel):
    """A weight or buffer, summarized as one flat row."""

    dtype: str
    shape: list[int]
    hash: str
    norm: float
    buckets: list[float]  # none for a GGUF file's quantized weight, whose norm is an estimate
    nonfinite: int = 0


class InputRounding(EventModel):
    """How a quantized kernel rounds its input before it multiplies."""

    bits: int = Field(ge=2, le=16)
    is_float: bool = False  # to a small float format, and not to evenly spaced levels
    # What shares a scale: so many adjacent columns, a token's row, or the whole tensor.
    group: Annotated[int, Field(gt=0)] | Literal["row", "tensor"] = "row"
    # The model's format asks for it, so it is a change to be found unless both runs have it.
    is_in_format: bool = False


class ModelDescription(EventModel):
    """A root model, described once by each process that runs it."""

    kind: Literal["model"] = "model"
    root: str  # as in `Pass.root`
    source: str = ""  # the checkpoint's name or path
    config: dict[str, JsonValue] = {}
    modules: dict[str, str] = {}  # path to class, recorded or not
    weights: dict[str, Fingerprint] = {}  # by path, such as "model.norm.weight"
    attributes: dict[str, dict[str, ContextValue]] = {}  # modules' plain ones, by path
    input_rounding: dict[str, InputRounding] = {}  # by path
    # A later description holds only this: the weights that changed, and the step that saw it.
    changed: dict[str, int] = {}


class TokenTexts(EventModel):
    """How token ids read, where the process has a tokenizer."""

    kind: Literal["token_texts"] = "token_texts"
    texts: dict[int, str]


class Loss(EventModel):
    """Data that the agent dropped since its last such event."""

    kind: Literal["loss"] = "loss"
    reason: str
    frames: int = 0
    passes: int = 0
    tensors: int = 0  # summaries that could not be taken
    whole_tensors: int = 0  # summarized, but not kept whole
    raised: int = 0  # passes that gave no output because they raised; `reason` is the class


class Unseen(EventModel):
    """Work that the agent could not see, such as CUDA-graph replay, or a limit of an import."""

    kind: Literal["unseen"] = "unseen"
    reason: str
    fix: str = ""
    blocks: bool = True  # a pass. False only where the model's output is still compared in full.


class CheckOutcome(EventModel):
    """One module's or operator's result under an in-process check."""

    kind: Literal["check"] = "check"
    check: CheckName
    module: str
    op: str = ""
    status: CheckStatus
    calls: int = 1  # calls with this status since the last such event
    step: int = 0
    message: str = ""
    metrics: dict[str, float] = {}  # of the worst of those calls


class CustomMetric(EventModel):
    """A number that an analysis hook returned."""

    kind: Literal["metric"] = "metric"
    name: str
    module: str
    step: int
    value: float


class GradientSummary(EventModel):
    """One parameter's gradient before an optimizer step."""

    kind: Literal["gradient"] = "gradient"
    parameter: str
    step: int
    max: float
    min: float
    norm: float
    hash: str
    bounds: list[float]
    shares: list[float]  # of values in each interval that `bounds` makes
    signs: str  # base64 of packed bits, 1 for positive, at places that depend only on the size
    sign_count: int


class Grafting(EventModel):
    """`isolate` gave this run's modules a baseline's tensors, and found these results."""

    kind: Literal["grafting"] = "grafting"
    baseline: str  # that run's id
    tokens: list[int]  # the names of the grafted tokens
    hashed: bool = False  # those names are keyed hashes; see `layerdiff_core.format.privacy`
    sites: list[str]  # the grafted inputs and outputs; see `layerdiff_core.format.site_keys`
    modules: dict[str, ModuleResult] = {}
    output: dict[str, JsonValue] | None = None  # `OutputEffect`, of the candidate as it is
    proof: Proof | None = None
    recommendation: Recommendation | None = None
    notes: list[str] = []
    is_whole: bool = False  # every token was grafted
    reasons: list[Reason] = []  # against a pass, from the comparison without grafts
    doubt: str | None = None  # one such reason, in runs that were stored without `reasons`


class Goodbye(EventModel):
    """The process ended in good order. Killed ones never send it."""

    kind: Literal["goodbye"] = "goodbye"


Event = Annotated[
    Environment
    | ModelDescription
    | TokenTexts
    | Loss
    | Unseen
    | CheckOutcome
    | CustomMetric
    | GradientSummary
    | Grafting
    | Goodbye,
    Field(discriminator="kind"),
]
