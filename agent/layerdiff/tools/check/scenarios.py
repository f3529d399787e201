"""The traffic of a check. Each scenario puts the engine into a state that bugs hide behind."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from layerdiff.tools.check.api import Api, Prompt, Request, Wave
from layerdiff.tools.check.errors import CheckError, RefusedRequest
from layerdiff.tools.check.prompts import Prompts
from layerdiff.tools.check.served import Exchange, Traffic

SHORTEST_CONTEXT = 32
BOUNDARIES = (16, 32, 64, 128, 256)  # the block sizes of engines' caches and kernels' tiles
_BATCHES = (2, 5, 9, 17, 33)  # just above the sizes at which engines change kernels or graphs
_LARGEST_BATCH = 65
_ANSWER = 8  # tokens
_SHORT_ANSWER = 4
_CANCELLED_ANSWER = 96
_CHEAP_BOUNDARY = 512  # a chunk or window up to this size gets requests of its own
_OWN_TOKENS = 4096  # of the user's prompts that are sent whole


class Limits(NamedTuple):
    context: int  # the most tokens of one request, with its answer
    window: int | None  # of sliding-window attention
    chats: bool = True  # False if what is served has no chat template


class Scenarios:
    def __init__(self, api: Api, prompts: Prompts, traffic: Traffic, settle: Callable[[], None]):
        """`settle` waits until `traffic` holds the recording of all that was sent."""
        self._api, self._prompts, self._traffic, self._settle = api, prompts, traffic, settle
        self.notes: list[str] = []
        self._limits = Limits(SHORTEST_CONTEXT, None)
        self._takes_lists = True

    def run(self, limits: Limits, progress: Callable[[float], None]) -> None:
        self._limits = limits
        steps = (
            self._long_context,  # first, since it finds the engine's real limit
            self._batches,
            self._boundaries,
            self._shared_prefix,
            self._mixed,
            self._cancelled,
            self._chat,
            self._own_prompts,
        )
        for number, step in enumerate(steps):
            progress(number / len(steps))
            step()
        self._settle()

    def _send(self, *waves: Wave) -> list[Exchange]:
        """Send the waves one after another, as one scenario. Return the last one's exchanges."""
        cost, made = 0, []
        for number, wave in enumerate(waves):
            ids = [[self._prompts.ids(prompt) for prompt in each.prompts] for each in wave]
            answers = self._api.send(wave)
            sent = [
                (request, prompt, answer)
                for request, prompts, own in zip(wave, ids, answers, strict=True)
                for prompt, answer in zip(prompts, own, strict=True)
            ]
            cost += sum(len(prompt) + request.max_tokens for request, prompt, _ in sent)
            made = [Exchange(*each, list(waves[: number + 1]), cost) for each in sent]
            self._traffic.exchanges += made
        return made

    def _alone(self, prompt: Prompt, answer: int = _SHORT_ANSWER) -> Wave:
        return [Request([prompt], answer)]

    def _new(self, tokens: int, answer: int = _SHORT_ANSWER) -> str:
        """A prompt of this length, or as much of it as fits beside its answer."""
        return self._prompts.new(min(tokens, self._limits.context - answer))

    def _long_context(self) -> None:
        while True:
            prompt = self._new(self._limits.context, _ANSWER)
            try:
                (exchange,) = self._send(self._alone(prompt, _ANSWER))
                break
            except RefusedRequest:  # not every engine says how long a request may be
                below = 1 << (self._limits.context - 1).bit_length() - 1
                if below <= SHORTEST_CONTEXT:
                    raise
                self._limits = self._limits._replace(context=below - 1)
        self._settle()
        steps = [step for each in exchange.served[:1] for step in each.steps if not step.is_decode]
        if len(steps) > 1 and (chunk := max(step.tokens for step in steps)) <= _CHEAP_BOUNDARY:
            for tokens in (chunk, chunk + 1, chunk + chunk // 2):
                self._send(self._alone(self._new(tokens)))
        elif len(steps) == 1 and len(exchange.ids) > _CHEAP_BOUNDARY:
            self.notes.append(
                f"The engine took a prompt of {len(exchange.ids):,} tokens in one pass. If it "
                "splits longer ones into chunks, raise --context to check those."
            )

    def _batches(self) -> None:
        """The prompts are shorter than a cache block, so that a batch brings no cache hit."""
        pool = [self._new(8 + number % 8, _ANSWER) for number in range(17)]
        for prompt in pool[:5]:
            self._send(self._alone(prompt, _ANSWER))
        for size in _BATCHES:
            self._together((pool * 2)[:size], _ANSWER)
        self._settle()
        largest, passes = self._traffic.largest_batch()
        if 1 < largest < _BATCHES[-1] and passes < _ANSWER:
            # The first answers ended before the last prompts arrived. That is not the engine's cap.
            self._together((pool * 2)[: _BATCHES[-1]], min(4 * _ANSWER, self._limits.context - 16))
        elif largest >= _BATCHES[-1]:
            self._together((pool * 4)[:_LARGEST_BATCH], _ANSWER)

    def _together(self, prompts: list[str], answer: int) -> None:
        """One request that lists them reaches the scheduler at once, where the engine takes it."""
        if self._takes_lists:
            with suppress(RefusedRequest):
                self._send([Request(list(prompts), answer)])
                return
        self._takes_lists = False
        self._send([Request([prompt], answer) for prompt in prompts])

    def _boundaries(self) -> None:
        """An answer that crosses a boundary tries both of its sides in decode."""
        window = self._limits.window
        own = [window] if window and 4 < window <= _CHEAP_BOUNDARY else []
        for boundary in dict.fromkeys([*BOUNDARIES, *own]):
            if boundary + 1 + _SHORT_ANSWER <= self._limits.context:
                is_cheap = boundary <= 64 or boundary == window
                for tokens in (boundary - 1, boundary, boundary + 1)[: 3 if is_cheap else 1]:
                    self._send(self._alone(self._new(tokens)))

    def _shared_prefix(self) -> None:
        """The cached part must span a whole block, and some engines' blocks hold 128 tokens."""
        tokens = min(136, self._limits.context * 5 // 8)
        prefix, tail = self._new(tokens), min(20, self._limits.context // 5)
        cold, other = (self._prompts.extended(prefix, tokens + tail) for _ in range(2))
        self._send(*(self._alone(prompt) for prompt in (cold, cold, other)))

    def _mixed(self) -> None:
        answer = min(32, self._limits.context // 2)
        for tokens in (40, 70):
            lead = Request([self._new(10, answer)], answer, "lead")
            self._send([lead, *self._alone(self._new(tokens))])

    def _cancelled(self) -> None:
        answer = min(_CANCELLED_ANSWER, self._limits.context // 2)
        for tokens in (12, 28):
            dropped = Request([self._new(20, answer)], answer, "cancel")
            self._send([dropped], self._alone(self._new(tokens, _ANSWER), _ANSWER))

    def _chat(self) -> None:
        if not getattr(self._prompts.tokenizer, "chat_template", None):
            return
        if not self._limits.chats:
            self.notes.append("The served file has no chat template, so none was checked.")
            return
        messages = [{"role": "user", "content": self._prompts.new(12)}]
        if self._fits(messages):
            try:
                self._send(self._alone(messages))
            except RefusedRequest:
                self.notes.append("The engine refused a chat request, so no template was checked.")

    def _own_prompts(self) -> None:
        left, sent = _OWN_TOKENS, 0
        for prompt in self._prompts.own:
            if left > 0 and self._fits(prompt):
                (exchange,) = self._send(self._alone(prompt, _ANSWER))
                left, sent = left - len(exchange.ids) - _ANSWER, sent + 1
        if sent < len(self._prompts.own):
            self.notes.append(
                f"{sent:,} of the {len(self._prompts.own):,} given prompts were sent whole. The "
                f"rest are too long for the context, or beyond a sample of {_OWN_TOKENS:,} tokens."
            )

    def _fits(self, prompt: Prompt) -> bool:
        return len(self._prompts.ids(prompt)) + _ANSWER <= self._limits.context


def greet(api: Api, text: str) -> None:
    """Send a first request, and drop the optional fields that the engine refuses."""
    while True:
        try:
            api.send([Request([text], 2)])
            return
        except RefusedRequest:
            if not api.optional:
                raise
            del api.optional[next(iter(api.optional))]


def limits_of(model: Any, served: int | None, asked: int | None, chunk: int | None) -> Limits:
    """The long request passes one chunk and one window. A small model affords a longer one."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    size = sum(parameter.numel() for parameter in model.parameters())
    affordable = 8192 if size < 20e6 else 4096 if size < 60e6 else 2048
    passed = [each for each in (window, chunk) if isinstance(each, int) and each <= 8192]
    most = served or getattr(config, "max_position_embeddings", None) or 1 << 30
    context = min(asked or max([affordable, *passed]) + 64, most - 1)
    if context < SHORTEST_CONTEXT:
        raise CheckError(
            f"A check needs a context of more than {SHORTEST_CONTEXT} tokens, and has {context}."
        )
    return Limits(context, window if isinstance(window, int) else None)
