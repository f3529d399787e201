"""What a `Recorder` does where torch is not installed. `TorchBackend` overrides all of it."""

from collections.abc import Mapping
from typing import Any

from layerdiff.arrays.stream import start_pass
from layerdiff.arrays.tokens import GivenTokens, as_numpy
from layerdiff.capture.state import context as contexts
from layerdiff.capture.state import control
from layerdiff.capture.state.run_state import RunState, current_run
from layerdiff.capture.stream import writer
from layerdiff_core.format.limits import storable
from layerdiff_core.notices import warn_once


class ArrayBackend:
    def start(self, run: RunState) -> None:
        if run.checking():
            self._needs_torch("LAYERDIFF_SHADOW, LAYERDIFF_CHECK_OPS or LAYERDIFF_PERTURB")

    def record(self, name: str, values: dict[str, Any], context: Mapping[str, object]) -> None:
        run, choice = current_run(), control.current()
        builder = start_pass("", run.clock.use(), run.given_tokens.get())
        tags = contexts.laid_over(choice.context, contexts.merged(contexts.current.get(), context))
        builder.add_dump(
            storable(name),
            {storable(slot): as_numpy(value) for slot, value in values.items()},
            contexts.difference(choice.context, tags),
            whole=choice.full is not None and choice.full.matches(name, ""),
        )
        writer.current().add_built(builder)

    def feed(self, tokens: GivenTokens) -> Any:
        """The tokens of a block, as `record` needs them."""
        return tokens

    def end_step(self, run: RunState) -> None:
        writer.flush(0, run)

    def weights(self, model: Any, name: str) -> list[tuple[str, Any]]:
        if current_run().enabled():
            self._needs_torch("dump_model", " Give the weights to dump_dict.")
        return []

    def dump_grad(self, name: str, tensor: Any, context: Mapping[str, object]) -> None:
        self._needs_torch("dump_grad", " Give the gradient to dump.")

    def attach(self, run: RunState, model: Any, *choices: Any) -> None:
        raise TypeError(
            f"attach needs a torch.nn.Module, not a {type(model).__name__}, and torch is not "
            "installed. Record arrays with dumper.tokens and dumper.dump."
        )

    def detach(self, run: RunState, model: Any) -> None:
        pass

    def attachment(self, model: Any) -> Any:
        return None

    def reattach(self, model: Any, attachment: Any) -> None:
        pass

    def _needs_torch(self, what: str, fix: str = "") -> None:
        warn_once(what, f"{what} needs torch, which is not installed, so it has no effect.{fix}")
