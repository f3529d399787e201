"""Whether the settings choose a call or a dump. It needs no torch."""

from collections.abc import Mapping

from layerdiff.capture.state import context as contexts
from layerdiff.capture.state import control
from layerdiff.capture.state.run_state import current_run
from layerdiff.capture.state.threads import thread
from layerdiff.capture.stream import writer
from layerdiff_core.notices import warn_once
from layerdiff_core.records import ContextValue


def is_wanted(name: str, context: Mapping[str, object]) -> bool:
    """Whether a dump made now would be recorded, so that its value is worth computing."""
    run = current_run()
    step = run.clock.use()
    if thread.tape is False or not (thread.tape or _records_outside_pass(step)):
        return False
    choice = control.current(run)
    tags = contexts.merged(contexts.current.get(), context) if choice.filter else ()
    is_chosen = control.is_chosen(name, "", None, choice.exclude)
    return is_chosen and passes_filter(name, "", step, tags)


def passes_filter(name: str, cls: str, step: int, tags: contexts.Context) -> bool:
    rules = control.current()
    if rules.filter is None:
        return True
    known: dict[str, ContextValue] = {"name": name, "cls": cls, "step": step}
    known["rank"] = writer.current().rank
    return rules.filter.matches(known | contexts.laid_over(rules.context, tags))


def _records_outside_pass(step: int) -> bool:
    writer.note_work()
    if not control.records(step):
        return False
    if (given := current_run().given_tokens.get()) is not None:
        return not given.is_idle
    if control.current().sample < 1:
        warn_once(
            "sample dumps",
            "LAYERDIFF_SAMPLE chooses requests by their tokens, so it cannot thin dumps that have "
            "none. Put them in a `dumper.tokens` block, or use LAYERDIFF_STEPS.",
        )
    return True
