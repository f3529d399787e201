"""The pretrained models, and the ways to feed each the same input."""

import inspect
import random
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
import transformers

from benchmarks.accuracy.texts import image, text


@dataclass(frozen=True)
class Subject:
    checkpoint: str
    family: str  # "decoder", "encoder", "seq2seq" or "vision"

    @property
    def schedules(self) -> list[str]:
        extra = {"decoder": ["whole", "chunked", "left_padded"], "seq2seq": ["whole"]}
        return ["plain", "batched", *extra.get(self.family, [])]


SUBJECTS = {
    "llama": Subject("HuggingFaceTB/SmolLM2-135M-Instruct", "decoder"),
    "distilgpt2": Subject("distilbert/distilgpt2", "decoder"),
    "bert": Subject("sentence-transformers/all-MiniLM-L12-v2", "encoder"),
    "t5": Subject("google-t5/t5-small", "seq2seq"),
    "dinov2": Subject("facebook/dinov2-small", "vision"),
    "gpt2": Subject("openai-community/gpt2", "decoder"),
    "distilbert": Subject("distilbert/distilbert-base-uncased", "encoder"),
    # No limit was set by looking at these.
    "roberta-held-out": Subject("FacebookAI/roberta-base", "encoder"),
    "flan-held-out": Subject("google/flan-t5-small", "seq2seq"),
}
DECODE_STEPS = 6


@lru_cache(maxsize=3)
def load(subject: Subject, dtype: str) -> torch.nn.Module:
    loaders = {
        "decoder": transformers.AutoModelForCausalLM,
        "seq2seq": transformers.AutoModelForSeq2SeqLM,
    }
    torch.manual_seed(0)  # some checkpoints lack a layer, such as RoBERTa's pooler
    loader = loaders.get(subject.family, transformers.AutoModel)
    return loader.from_pretrained(subject.checkpoint, dtype=getattr(torch, dtype)).eval()


@cache
def _tokenizer(checkpoint: str) -> transformers.PreTrainedTokenizerBase:
    return transformers.AutoTokenizer.from_pretrained(checkpoint)


def inputs(subject: Subject, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The input, and an unrelated longer one to batch it with."""
    if subject.family == "vision":
        return image(seed), image(seed + 10_000)
    length = random.Random(seed).randint(32, 72)
    first, second = (_tokenizer(subject.checkpoint)(text(s)).input_ids for s in (seed, -seed - 1))
    return torch.tensor([first[:length]]), torch.tensor([second[: length + 5]])


def feed(subject: Subject, model, given: torch.Tensor, other: torch.Tensor, schedule: str) -> None:
    if subject.family == "vision":
        model((torch.cat([other, given]) if schedule == "batched" else given).to(model.dtype))
        return
    target = given[:, 3:15]
    arguments = {"input_ids": given}
    if schedule in ("batched", "left_padded"):
        pad = (5, 0) if schedule == "left_padded" else (0, 5)
        mask = torch.cat(
            [torch.ones_like(other), torch.nn.functional.pad(torch.ones_like(given), pad)]
        )
        arguments = {
            "input_ids": torch.cat([other, torch.nn.functional.pad(given, pad)]),
            "attention_mask": mask,
        }
        if schedule == "left_padded":
            arguments["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        target = target.expand(2, -1)
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    if subject.family == "seq2seq" and schedule == "plain":
        encoded, kept = model.get_encoder()(**arguments), None
        for token in target.split(1, dim=1):
            kept = model(encoder_outputs=encoded, decoder_input_ids=token, **{key: kept})[1]
    elif subject.family == "seq2seq":
        model(**arguments, decoder_input_ids=target)
    elif subject.family == "decoder" and schedule in ("plain", "chunked"):
        sizes = [given.shape[1] - DECODE_STEPS] + [1] * DECODE_STEPS
        kept = None
        for chunk in given.split(sizes if schedule == "plain" else 17, dim=1):
            kept = model(chunk, use_cache=True, **{key: kept})[1]
    else:
        model(**arguments)
