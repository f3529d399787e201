"""One debugger's state: its step, its window, and its hold on capture."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook

from layerdiff.capture.state import control, launch
from layerdiff.capture.state.run_state import default_run
from layerdiff.capture.stream import writer
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.debugger import discovery
from layerdiff.debugger.choice import as_rule
from layerdiff.debugger.config import Config
from layerdiff.debugger.dataloader import on_each_batch
from layerdiff.debugger.free_benchmark import FreeBenchmark
from layerdiff.debugger.gradients import GradientMonitor
from layerdiff.debugger.tracker import Tracker
from layerdiff.debugger.watchlist import Watchlist
from layerdiff.debugger.window import Window
from layerdiff_core.naming import seed_name


class Conductor:
    """Not thread-safe: `PrecisionDebugger` holds a lock around it."""

    def __init__(self, config: Config, on_batch: Callable[[], None]) -> None:
        self.config = config
        self.run = default_run()
        self.step = 0
        self.watchlist = Watchlist(config)
        self._undo = ExitStack()
        self._window: Window | None = None
        self._tracker: Tracker | None = None
        self._given: list[Module] = []
        self._trains = False
        self._had_batch = False
        self._monitor: GradientMonitor | None = None
        self._benchmark = FreeBenchmark(config) if config.task == "free_benchmark" else None
        self._name_the_run()
        self._take_over_capture()
        self._undo.callback(register_optimizer_step_post_hook(self._after_optimizer).remove)
        if config.enable_dataloader:
            self._undo.callback(on_each_batch(on_batch))

    def start(self, given: list[Module], token_range: Sequence[int] | None) -> None:
        window = Window(token_range)
        self._end_window()
        self._given = given or self._given
        if self.config.task == "grad_probe":
            for model in self._given:
                self.monitor(model)
            return
        if self._benchmark:
            if self._wants(self.step):
                self.run.attached = True
                self._for_each_model(self._benchmark.start)
            return
        if self.config.level == "debug" or not self._wants_rank():
            return
        # Follow the models in unrecorded steps too, since later token names depend on them.
        self._for_each_model(self.watchlist.add)
        if self._wants(self.step):
            self.run.attached = True
            self._window = window
            self._track()

    def stop(self) -> None:
        was_recording = self._window is not None
        self._end_window()
        if was_recording:
            writer.flush(0)

    def next_step(self) -> None:
        self.stop()
        self.run.clock.advance()
        self.set_step(self.step + 1)

    def set_step(self, step: int) -> None:
        self.step = step
        # Once weights change, equal tokens give equal rows only within one step.
        self.run.salt = seed_name("training", step) if self._trains else 0

    def next_batch(self) -> None:
        if self._had_batch:
            self.next_step()
        self._had_batch = True
        self.start([], None)

    def monitor(self, model: Module) -> None:
        if self._monitor is None:
            self._monitor = GradientMonitor(self.config, self._wants, self.step)
            self._undo.callback(self._monitor.close)
        self.run.attached |= self._wants_rank()
        self._monitor.watch(model)

    def begin_unit(self, module: Module, name: str) -> None:
        if self._wants_rank():
            self.watchlist.begin_unit(module, name)

    def can_save(self) -> bool:
        """Whether `save` records now. At level debug it needs no start()."""
        self.run.attached |= self._is_open()
        return self._is_open()

    def close(self) -> None:
        self.stop()
        self.watchlist.close()
        self._undo.close()

    def _track(self) -> None:
        has_operators = self.config.level != "L0"
        if self._given and all(hasattr(model, "_orig_mod") for model in self._given):
            # Start no tracker, since it cannot see inside compiled code.
            if has_operators:
                report_unseen(
                    "The operators of a compiled model are not recorded.",
                    "Run it uncompiled, or use level L0.",
                    blocks=False,
                )
        elif has_operators or self.config.records("backward"):
            self._tracker = Tracker(self.config, self.watchlist, not self._given)

    def _for_each_model(self, action: Callable[[Module], None]) -> None:
        discovery.listen(None if self._given else action)
        for model in self._given:
            action(model)

    def _is_open(self) -> bool:
        if self.config.level == "debug":
            return self._wants(self.step)
        window = self._window
        return window is not None and window.is_open()

    def _end_window(self) -> None:
        self._window = None
        discovery.listen(None)
        if self._tracker:
            self._trains |= self._tracker.saw_backward
            self._tracker.close()
            self._tracker = None
        if self._benchmark:
            self._benchmark.stop()

    def _wants(self, step: int) -> bool:
        return step in self.config.step and self._wants_rank()

    def _wants_rank(self) -> bool:
        return self.config.dump_enable and launch.rank_and_world_size()[0] in self.config.rank

    def _after_optimizer(self, *_: object) -> None:
        self._trains = True

    def _name_the_run(self) -> None:
        folder, settings = self.config.dump_path, self.run.settings
        if folder is not None and not settings.given("RUN"):
            name = os.path.basename(os.path.abspath(folder))
            self.run.settings = settings.but(RUN=name)
            self._undo.callback(setattr, self.run, "settings", settings)
            if self.run.variable():  # child processes record too, and join the run by its name
                os.environ["LAYERDIFF_RUN"] = name
                self._undo.callback(os.environ.pop, "LAYERDIFF_RUN", None)
        writer.follow_settings(self.run)
        if writer.existing(self.run) is None:  # earlier passes belong to no run
            self.run.clock.reset()

    def _take_over_capture(self) -> None:
        config = self.config
        whole = ["*"] if config.task == "tensor" else [*map(as_rule, config.tensor_list)]
        full = ",".join([*whole, self.run.settings.given("FULL") or ""]) if whole else None
        control.override(full=full, full_on_nan=config.task == "overflow_check" or None)
        self.run.set_gate(self._is_open)
        self.run.clock.use()
        self._undo.callback(control.override, full=None, full_on_nan=None)
        self._undo.callback(self.run.set_gate, None)
