"""Does one task in the process that runs the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch.nn import Module

from layerdiff.capture.trace.boundaries import BoundaryTape
from layerdiff.recorder import session
from layerdiff.tools.isolation.grafting import Grafter, Prover, Restorer
from layerdiff.tools.isolation.harm import HarmScorer
from layerdiff.tools.isolation.keeping import Keeper, Watcher
from layerdiff.tools.isolation.repairs import Repairer, WeightKeeper
from layerdiff.tools.isolation.task import Task

_VISITORS: dict[str, type[Watcher]] = {
    "keep": Keeper,
    "watch": Watcher,
    "graft": Grafter,
    "harm": HarmScorer,
    "prove": Prover,
    "restore": Restorer,
    "weights": WeightKeeper,
    "repair": Repairer,
}


def start_from_file(path: str) -> None:
    """In a process that `layerdiff isolate` launched. Banks open once a model runs."""
    task = Task.model_validate_json(Path(path).read_bytes())

    def on_model(root: Module) -> None:
        BoundaryTape.visitor = BoundaryTape.visitor or _VISITORS[task.mode](task)
        if isinstance(BoundaryTape.visitor, HarmScorer):
            BoundaryTape.visitor.prepare(root)

    session.on_model(on_model)


@contextmanager
def working_on(task: Task, root: Module) -> Iterator[None]:
    visitor = _VISITORS[task.mode](task)
    with ExitStack() as undo:
        if isinstance(visitor, HarmScorer):
            undo.enter_context(visitor.prepare(root))
        BoundaryTape.visitor = visitor
        try:
            yield
        finally:
            BoundaryTape.visitor = None
            visitor.close()
