"""Finds the tokens, the mask and the cache among a call's arguments, without reading the device."""

import re
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import Embedding, Module, Parameter

from layerdiff.capture.model.adapter import Feed, HostCopy
from layerdiff.capture.model.grid import Grid
from layerdiff.capture.model.inspection import config_of, mapping_of, peek
from layerdiff.capture.model.models import Model
from layerdiff.capture.state.run_state import current_run
from layerdiff.engines.default import history, samples
from layerdiff.engines.default.samples import SampleFeed, Summaries
from layerdiff.engines.default.text import Text
from layerdiff.engines.default.text_feed import Prefix, TextFeed
from layerdiff.engines.default.traits import (
    CACHE_NAME,
    POSITION_NAME,
    Traits,
    held_cache,
    traits_of,
)
from layerdiff.nested import named_leaves

Arguments = dict[str, Any]

_NO_SAMPLE = re.compile(
    r"mask|label|target|freq|rope|^cos|^sin|position|bias|temperature|_embeds$|^encoder_|cu_seq"
)
_MASK_NAME = re.compile(r"^(attention_|attn_|pad_|padding_|(src_)?key_padding_)?mask$")
_ID_DTYPES = (torch.int64, torch.int32)


def read_call(
    model: Model,
    module: Module,
    arguments: Arguments,
    filled_slots: Callable[[Any], int | Tensor | None] = history.filled_slots,
) -> Feed | None:
    """None where the call computes no values."""
    first = next(iter(arguments.values()), None)
    if (batch := mapping_of(first)) and not any(map(_is_ids, arguments.values())):  # model(batch)
        others = dict([*arguments.items()][1:])
        arguments = {str(key): value for key, value in batch.items()} | others
    if any(map(_is_symbolic, arguments.values())):
        return None
    traits = traits_of(module, model.root)
    own = _decoder_arguments(module, arguments) if traits.has_encoder else arguments
    cache = cache_among(own) if traits.causal else None
    text = _text(own)
    if text is None:
        tensors = _tensors({k: v for k, v in arguments.items() if not re.search("mask|label", k)})
        if not tensors and any(_is_empty(value) for value in arguments.values()):
            return None
        anonymous = SampleFeed(tensors, current_run().clock.upcoming)
        model.notes.setdefault("first sample", anonymous)
        return anonymous
    is_held = cache is None and traits.causal and traits.holds_cache
    prefix = _prefix(model, traits, text, held_cache(module) if is_held else cache, filled_slots)
    _read_mask(text, own, prefix)
    kept = own.get("logits_to_keep")
    mask = own.get("attention_mask")
    keys = prefix.past + text.length if isinstance(prefix.past, int) else 0
    grid = Grid(
        text.batch,
        text.length,
        key_length=mask.shape[-1] if isinstance(mask, Tensor) and mask.ndim else keys,
        pooled=not traits.causal,
        kept_logits=kept if isinstance(kept, int) and kept < text.length else 0,
    )
    feed = TextFeed(grid, text, traits.causal, prefix)
    ids = _ids_among(own)
    if traits.causal and text.ids is not None and type(ids) is Tensor and type(kept) is not Tensor:
        feed.ids, feed.sequences = ids, text.batch
    feed.caches = lambda: [held_cache(module) if is_held else cache]
    feed.role = "encoder" if not traits.causal else "embedding" * isinstance(module, Embedding)
    others = {k: v for k, v in arguments.items() if v is not cache and not _NO_SAMPLE.search(k)}
    if floats := [tensor for tensor in _tensors(others) if tensor.is_floating_point()]:
        feed.floats = samples.summarize_samples(floats, text.batch)
        feed.grid = grid._replace(samples=True, patches=samples.patch_count(_tensors(others)))
    # `generate` may run the tower first. Use the image as the condition, and not its features.
    tower = model.notes.pop("first sample", None) if feed.role != "embedding" else None
    if tower is not None and any(name.endswith("_encoder_outputs") for name in others):
        feed.floats = tower.inputs if text.batch % tower.grid.batch == 0 else feed.floats
    _read_encoder(feed, traits, arguments, own)
    if feed.role != "embedding":
        model.notes["latest"] = feed.history
    return feed


def _is_empty(value: object) -> bool:
    return isinstance(value, Tensor) and not value.numel()


def _is_symbolic(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_meta or isinstance(value, torch._subclasses.FakeTensor)
    return isinstance(value, torch.fx.Proxy)


def _tensors(value: Any) -> list[Tensor]:
    found = (tensor for _, tensor in named_leaves(value, torch.is_tensor, depth=3, most=64))
    dense = (each for each in found if each.layout is torch.strided and not each.is_nested)
    return [each for each in dense if each.numel() and not isinstance(each, Parameter)]


def _decoder_arguments(module: Module, arguments: Arguments) -> Arguments:
    """An encoder-decoder's arguments, as its decoder alone would get them."""
    if "encoder_hidden_states" in arguments:
        return arguments
    own = {k.removeprefix("decoder_"): v for k, v in arguments.items() if k.startswith("decoder_")}
    own |= {
        k: v for k, v in arguments.items() if history.is_cache_object(v) or k == "past_key_values"
    }
    config, labels = config_of(module), arguments.get("labels")
    start, pad = peek(config, "decoder_start_token_id"), peek(config, "pad_token_id")
    derived = "input_ids" not in own and "inputs_embeds" not in own
    if derived and _is_ids(labels) and labels.ndim == 2 and start is not None and pad is not None:
        shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=start)
        own["input_ids"] = shifted.masked_fill(shifted == -100, pad)
    return own


def _is_ids(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype in _ID_DTYPES and value.numel() > 0


def _ids_among(arguments: Arguments) -> Any:
    if arguments.get("input_ids") is None and arguments.get("inputs_embeds") is None:
        return next((value for value in arguments.values() if isinstance(value, Tensor)), None)
    return arguments.get("input_ids")


def _text(arguments: Arguments) -> Text | None:
    embeds, ids = arguments.get("inputs_embeds"), _ids_among(arguments)
    if _is_ids(ids) and ids.ndim in (1, 2) and not ids.is_nested:
        text = Text(len(ids) if ids.ndim == 2 else 1, ids.shape[-1], ids=HostCopy(ids))
    elif isinstance(embeds, Tensor) and embeds.ndim == 3 and embeds.numel():
        text = Text(len(embeds), embeds.shape[1], embeddings=list(samples.embeddings))
        text.embeds = Summaries((embeds, text.batch * text.length))
    else:
        return None
    for name, value in arguments.items():
        if POSITION_NAME.search(name) and (text.positions is None or name == "position_ids"):
            if type(value) is int:
                text.positions = value
            elif _is_ids(value) and value.ndim <= 2:
                text.positions = HostCopy(value)
        elif re.fullmatch("cu_seq_?lens(_q)?", name) and _is_ids(value):
            text.boundaries = HostCopy(value)
        elif (
            name == "token_type_ids" and _is_ids(value) and value.shape == (text.batch, text.length)
        ):
            text.types = HostCopy(value)
    return text


def cache_among(arguments: Arguments) -> Any:
    for value in arguments.values():
        if history.is_cache_object(value):
            return value
    for name, value in arguments.items():
        if CACHE_NAME.search(name) and not isinstance(value, (bool, int, float, str)):
            return value
    # Under any other name, a cache is known by having come out of an earlier pass.
    return next(filter(history.history_of, arguments.values()), None)


def _prefix(
    model: Model,
    traits: Traits,
    text: Text,
    cache: Any,
    filled_slots: Callable[[Any], int | Tensor | None],
) -> Prefix:
    latest = model.notes.get("latest")
    prefix = Prefix(latest=latest, step=current_run().clock.step)
    may_continue = text.length == 1 or isinstance(text.positions, int)
    if cache is not None:
        past, prefix.history = filled_slots(cache), history.history_of(cache)
        prefix.past = HostCopy(past) if isinstance(past, Tensor) else past
        if prefix.history is None and traits.holds_cache:  # perhaps cut back to a given position
            prefix.history, prefix.in_doubt = latest, True
    elif traits.causal and not traits.is_stateless and may_continue:
        # The model may keep a cache of its own, and then only positions tell where it stands.
        prefix.past, prefix.history, prefix.in_doubt = None, latest, True
    return prefix


def _read_mask(text: Text, arguments: Arguments, prefix: Prefix) -> None:
    name = min(filter(_MASK_NAME.search, arguments), default="")  # "attention_mask" sorts first
    mask = arguments.get(name)
    if isinstance(mask, dict):  # one for each kind of layer
        mask = mask.get("full_attention", next(iter(mask.values()), None))
    text.may_be_packed = True
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4) or mask.shape[-1] < text.length:
        return
    is_square = text.batch == text.length and not re.search("attention|pad", name)
    if mask.ndim == 4:
        if 1 < text.length == mask.shape[2] and mask.shape[0] in (1, text.batch):
            text.mask = HostCopy(_real_tokens(mask[:, 0], prefix))
    elif mask.shape[0] == text.batch and not is_square:
        text.mask = HostCopy(mask == 0 if name.endswith("key_padding_mask") else mask)
        text.mask_may_mark_padding = not name.endswith(("attention_mask", "key_padding_mask"))
        text.may_be_packed = False


def _real_tokens(mask: Tensor, prefix: Prefix) -> Tensor:
    """From [batch, queries, keys]. Padding cannot see itself, or sees all to avoid NaN."""
    queries, keys = mask.shape[1:]
    past = prefix.past.peek() if isinstance(prefix.past, HostCopy) else prefix.past
    if not isinstance(past, int) or past + queries > keys:
        past = keys - queries
    block = mask[:, :, past : past + queries]
    allowed = block > -1e4 if block.is_floating_point() else block != 0
    return allowed.diagonal(dim1=1, dim2=2) & (allowed[:, -1] | ~allowed.all(dim=2))


def _read_encoder(feed: TextFeed, traits: Traits, arguments: Arguments, own: Arguments) -> None:
    batch = feed.grid.batch
    given = arguments.get("encoder_outputs", arguments.get("encoder_hidden_states"))
    memory = samples.main_tensor(given)
    if memory is not None and memory.ndim == 3 and memory.shape[0] == batch:
        recent = list(samples.encodings)
        feed.memory, feed.floats = (Summaries((memory, batch)), recent), None
        if any(earlier.grid.length == memory.shape[1] for earlier, _ in recent):
            feed.grid = feed.grid._replace(encoder_length=memory.shape[1], samples=False)
        else:
            feed.grid = feed.grid._replace(samples=True)
    elif memory is not None:
        feed.floats = samples.summarize_samples([memory], batch)
    elif traits.has_encoder and own is not arguments:
        theirs = {k: v for k, v in arguments.items() if not re.match("decoder_|labels", k)}
        if (source := _text(theirs)) is not None and source.batch == batch:
            _read_mask(source, theirs, Prefix())
            feed.source = source
            feed.grid = feed.grid._replace(encoder_length=source.length)
