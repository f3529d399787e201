"""The task `free_benchmark`: config.json's words for `layerdiff.perturb`."""

from contextlib import ExitStack

from torch.nn import Module

from layerdiff.debugger import choice
from layerdiff.debugger.config import Config
from layerdiff.tools.checks import Check, perturb

LOG_NAME = "free_benchmark.csv"


class FreeBenchmark:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._checks: dict[Module, Check] = {}  # kept across steps, for what preheating learns
        self._running = ExitStack()

    def start(self, model: Module) -> None:
        if model not in self._checks:
            self._checks[model] = self._check_of(model)
        self._running.enter_context(self._checks[model])

    def stop(self) -> None:
        self._running.close()

    def _check_of(self, model: Module) -> Check:
        config = self._config
        modules = [(path, type(module).__name__) for path, module in model.named_modules()]
        by_operator = config.level in ("L1", "mix")
        operators = [
            name
            for name in config.list
            if by_operator and not any(choice.module_test(name)(*module) for module in modules)
        ]
        names = [name for name in config.list if name not in operators]
        in_scope = choice.paths_in_scope(modules, config.scope)
        rules = [choice.as_rule(name) for name in names] or ["*"]
        if len(in_scope) < len(modules):
            chosen = (m for m in modules if not names or choice.matches_any(names, *m))
            rules = [f"path:{path}" for path, _ in chosen if path and path in in_scope]
        check = perturb(
            model,
            rules,
            mode=config.pert_mode,
            handler=config.handler_type,
            level="op" if by_operator else "module",
            stage=config.fuzz_stage,
            preheat=config.preheat_step * config.if_preheat,
            ops=[f"*{choice.bare_operator(name)}*" for name in operators] or "*",
            log=config.dump_path and config.dump_path / LOG_NAME,
        )
        check._announces = True
        return check
