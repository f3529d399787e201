"""Keyed hashes in place of token ids. docs/production.md says what they hide, and what not.

Each id is hashed together with the name of the prefix that it follows. A word then has another
hash in every context, so counting the hashes tells nothing, and yet two runs agree on them.
"""

from dataclasses import replace
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from layerdiff_core.config.settings import EMPTY_KEY, Settings
from layerdiff_core.errors import ConfigurationError
from layerdiff_core.events import Environment, Event, Grafting, TokenTexts
from layerdiff_core.notices import warn_once
from layerdiff_core.records import UNMAPPED, Pass, TensorSpec, TokenFlag
from layerdiff_core.rows import Rows, summarize

KEY_LABEL = "privacy_key"  # in a run's environment: tells keys apart, and reveals none
_SHORTEST_KEY = 16
_ID_DTYPES = ("int16", "int32", "int64", "uint16", "uint32", "uint64")
_MOST_CHOICES, _MOST_EXPERTS = 64, 4096
_EXACT_IN_FLOAT32 = 1 << 24


class Privacy:
    def __init__(self, key: str) -> None:
        secret = blake2b(key.encode(errors="surrogateescape"), digest_size=32).digest()
        self._keyed = blake2b(key=secret, digest_size=8)
        self.label = f"{int(self._hashes(b'label', np.zeros(1, np.uint64))[0]):016x}"[:8]

    @classmethod
    def from_settings(cls, settings: Settings) -> "Privacy | None":
        """None if the key is unset. An empty key raises, since CI gives that for a lost secret."""
        if (key := settings.given("PRIVACY_KEY")) is None:
            if settings.is_blank("PRIVACY_KEY"):
                raise ConfigurationError(EMPTY_KEY)
            return None
        if len(key) < _SHORTEST_KEY:
            warn_once(
                "PRIVACY_KEY",
                "LAYERDIFF_PRIVACY_KEY is short enough to be guessed. "
                "Make one with `openssl rand -hex 32`.",
            )
        return cls(key)

    def hide_events(self, events: list[Event]) -> list[Event]:
        return [self._hidden_event(event) for event in events if not isinstance(event, TokenTexts)]

    def hide(self, item: Pass) -> Pass:
        """A copy with no token id in it, and no whole tensor. A hidden pass stays as it is."""
        if (item.tokens["flags"] & int(TokenFlag.HASHED)).any():
            return item
        plain, tokens = item.tokens, item.tokens.copy()
        for column in ("name", "previous"):
            named = plain[column] != 0
            tokens[column][named] = self._hashes(b"name", plain[column][named])
        has_id = plain["id"] >= 0
        # A bidirectional token has no prefix, so hash its id with its own name.
        causal = (plain["flags"] & int(TokenFlag.BIDIRECTIONAL)) == 0
        contexts = np.where(causal, plain["previous"], plain["name"])
        tokens["id"][has_id] = self._ids(contexts[has_id], plain["id"][has_id])
        tokens["flags"] |= np.uint32(TokenFlag.HASHED)
        schedule = item.schedule and item.schedule.model_copy(update={"cached_ids": {}})
        rows, top = self._hidden_rows(item), self._hidden_top(item)
        return replace(item, tokens=tokens, rows=rows, top=top, whole=b"", schedule=schedule)

    def _hidden_event(self, event: Event) -> Event:
        if isinstance(event, Environment):
            return Environment(values={KEY_LABEL: self.label} | event.values | {"command": None})
        if isinstance(event, Grafting) and not event.hashed:
            names = self._hashes(b"name", np.array(event.tokens, np.uint64))
            return event.model_copy(update={"tokens": sorted(names.tolist()), "hashed": True})
        return event

    def _hidden_top(self, item: Pass) -> Rows:
        """A predicted token gets the hash that it would have if it came next."""
        top, starts = item.top.copy(), item.layout.top_starts
        for tensor in np.flatnonzero(np.diff(starts)).tolist():
            ids = top["ids"][starts[tensor] : starts[tensor + 1]]
            names = _by_row(item, tensor, "name")
            known = (ids >= 0) & (names != 0)[:, None]
            ids[known] = self._ids(np.broadcast_to(names[:, None], ids.shape)[known], ids[known])
            ids[~known] = -1
        return top

    def _hidden_rows(self, item: Pass) -> Rows:
        """Hash the rows of integers and dumped text. A narrow row's summary holds its values."""
        layout = item.layout
        dumped = {n for call in layout.calls if call.kind == "dump" for _, n in call.outputs}
        integers = [
            n
            for n, spec in enumerate(layout.tensors)
            if spec.dtype in _ID_DTYPES or (n in dumped and _may_be_text(spec))
        ]
        if not integers:
            return item.rows
        hidden = replace(item, rows=item.rows.copy())
        for tensor in integers:
            if not _holds_no_ids(item, tensor):
                names = _by_row(item, tensor, "name")
                for segment in hidden.rows_of(tensor):
                    values = self._hashes(b"row", names, segment["hash"]) % _EXACT_IN_FLOAT32
                    segment[:] = summarize(values.astype(np.int64)[:, None])
        return hidden.rows

    def _ids(self, contexts: NDArray[np.uint64], ids: NDArray[np.int32]) -> NDArray[np.int32]:
        return (self._hashes(b"id", contexts, ids.astype(np.uint64)) >> 33).astype(np.int32)

    def _hashes(self, purpose: bytes, *columns: NDArray[np.uint64]) -> NDArray[np.uint64]:
        data, size = np.stack(columns, axis=1).astype("<u8").tobytes(), 8 * len(columns)
        digests = []
        for start in range(0, len(data), size):
            keyed = self._keyed.copy()
            keyed.update(purpose + data[start : start + size])
            digests.append(keyed.digest())
        return np.frombuffer(b"".join(digests), "<u8")


def _by_row(item: Pass, tensor: int, column: str) -> NDArray[np.uint64]:
    """A field of the token behind each of a tensor's rows, or 0 where there is none."""
    spec = item.layout.tensors[tensor]
    values = np.zeros(spec.rows, np.uint64)
    if spec.axis != UNMAPPED:
        rows = item.axes[spec.axis]
        real = (rows >= 0) & ((item.tokens["flags"] & int(TokenFlag.PADDING)) == 0)
        values[rows[real]] = item.tokens[column][real]
    return values


def _may_be_text(spec: TensorSpec) -> bool:
    """A string of bytes, or one byte a token. Quantized activations have wider rows."""
    is_string = sum(size > 1 for size in spec.shape) <= 1
    return spec.dtype == "uint8" and (is_string or spec.width == 1)


def _holds_no_ids(item: Pass, tensor: int) -> bool:
    """Whether it holds positions or a router's choices. Verdicts need those unhashed."""
    spec, rows, calls = item.layout.tensors[tensor], item.rows_of(tensor), item.layout.calls
    slots = (slot for call in calls for slot, held in call.inputs if held == tensor)
    if any("position" in slot for slot in slots):
        return True
    if spec.axis == UNMAPPED or not 1 < spec.width <= _MOST_CHOICES:
        return False
    chosen_inside = any(
        call.parent >= 0 and any("float" in item.layout.tensors[t].dtype for _, t in call.inputs)
        for call in calls
        if any(held == tensor for _, held in call.outputs)
    )
    return chosen_inside and bool((rows["max"] < _MOST_EXPERTS).all())
