"""What `isolate` finds, beyond what a comparison does."""

from pydantic import BaseModel, ConfigDict


class _Model(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="null")


class Cause(_Model):
    pattern: str  # such as "gain_per_head" or "rope_layout"
    description: str
    explained: float  # the share of the squared error that it accounts for


class Proof(_Model):
    """The output's error as the candidate is, and with the culprits' tensors replaced."""

    kl_before: float | None  # mean, in nats; None for a model with no logits
    kl_after: float | None
    rel_l2_before: float | None
    rel_l2_after: float | None
    unexplained: bool  # what is left is more than noise


class Recommendation(_Model):
    """The quantized modules that are most worth keeping in high precision."""

    modules: list[str]
    rules: str  # the same, as rules
    kl_before: float
    kl_after: float  # measured with the baseline's weights in those modules


class ModuleResult(_Model):
    own_error: float | None = None
    harm: float | None = None
    format_error: float | None = None  # what honest rounding to its weights' format gives
    accepted: bool = False  # that explains its error, and the user expects it
    causes: list[Cause] = []
    reproducer: str | None = None
