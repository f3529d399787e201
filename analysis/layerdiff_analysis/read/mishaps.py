"""What a run's frames say went wrong while it was recorded."""

from dataclasses import dataclass, field

from layerdiff_core.events import Environment, Loss, Unseen
from layerdiff_core.format.frame import Frame


@dataclass
class Mishaps:
    """Gathered from a run's frames, whose rows need not have been read."""

    raised: dict[str, int | None] = field(default_factory=dict)  # the first step, by exception
    has_losses: bool = False
    unseen: list[Unseen] = field(default_factory=list)
    _has_agent: bool = False

    def add(self, frame: Frame) -> None:
        for item in frame.passes:
            if (name := item.context.get("raised")) and self.raised.get(str(name)) is None:
                self.raised[str(name)] = item.step
        for event in frame.events:
            self._has_agent |= isinstance(event, Environment)
            if isinstance(event, Loss):
                self.has_losses |= bool(event.frames or event.passes or event.tensors)
                if event.raised:
                    self.raised.setdefault(event.reason, None)
            elif isinstance(event, Unseen) and event not in self.unseen:
                self.unseen.append(event)

    @property
    def blocking(self) -> list[Unseen]:
        """Imports that were stored without the field `blocks` hold only notes."""
        events = (event for event in self.unseen if event.blocks)
        return [e for e in events if self._has_agent or "blocks" in e.model_fields_set]
