"""Gates: limits on how far the model's output may move, whatever its modules do."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

GateStatus = Literal["passed", "failed", "undecided"]


class Gates(BaseModel):
    """Each description is also the help of the flag of that name."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_kl: float | None = Field(
        default=None, ge=0, description="the mean KL of the output, in nats"
    )
    min_top1: float | None = Field(
        default=None, ge=0, le=1, description="the share of positions with the same top token"
    )
    max_perplexity_ratio: float | None = Field(
        default=None,
        ge=1,
        description="the candidate's perplexity over the baseline's, such as 1.01",
    )
    max_logprob_diff: float | None = Field(
        default=None, ge=0, description="the mean change in log p of the tokens that came next"
    )
    max_token_logprob_diff: float | None = Field(
        default=None, ge=0, description="the largest change in log p of one such token"
    )
    max_sequence_ratio: float | None = Field(
        default=None,
        ge=1,
        description="each sequence's importance ratio and its inverse, such as 1.2",
    )

    min_cosine: float | None = Field(
        default=None,
        ge=-1,
        le=1,
        description="the cosine of the output's worst row, for outputs that are not logits",
    )

    def limits(self) -> dict[str, float]:
        """The gates that are set."""
        return self.model_dump(exclude_none=True)

    def over(self, others: "Gates") -> "Gates":
        return Gates(**others.limits() | self.limits())


def flag_of(gate: str) -> str:
    return "--" + gate.replace("_", "-")
