"""Passes of arrays in the current recorder's run."""

from layerdiff.arrays.passes import PassBuilder
from layerdiff.arrays.tokens import GivenTokens
from layerdiff.capture.state import context, control
from layerdiff.capture.stream import writer


def start_pass(root: str, step: int, tokens: GivenTokens | None) -> PassBuilder:
    """A builder with the run's tags and budgets. Give it to `writer.current().add_built`."""
    choice = control.current()
    tags = context.laid_over(choice.context, context.current.get() if root else ())
    builder = PassBuilder(root, step, tokens, tags, allowance=writer.current().allowance)
    builder.budget, builder.one_in = choice.pass_tokens, choice.one_in
    builder.keeps_first_nonfinite, builder.stray = choice.full_on_nan, not root
    return builder
