"""The models that the debugger records, and what its config asks of each of their modules."""

from typing import NamedTuple
from weakref import WeakSet

from torch.nn import Module

from layerdiff.capture.model import models
from layerdiff.capture.model.inspection import uncompiled
from layerdiff.capture.state import control
from layerdiff.capture.state.run_state import current_run
from layerdiff.capture.state.weak import ByIdentity
from layerdiff.debugger import choice
from layerdiff.debugger.config import Config
from layerdiff.recorder.dumping import dumper


class Role(NamedTuple):
    in_scope: bool = True
    listed: bool = True  # the operators inside it are recorded
    recorded: bool = False  # as a module
    is_unit: bool = False


class Watchlist:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.has_scope = bool(config.scope) and not choice.is_operator_scope(config.scope)
        self._roots: WeakSet[Module] = WeakSet()
        self._roles = ByIdentity[Role]()
        self._units: list[tuple[Module, models.Attachment | None]] = []

    def role(self, module: Module) -> Role | None:
        if any(module is unit for unit, _ in self._units):
            return Role(is_unit=True)
        return self._roles.get(module)

    def add(self, model: Module) -> None:
        model = uncompiled(model)
        if model in self._roots:
            return
        self._roots.add(model)
        config, variables = self._config, control.current()
        modules = {module: (path, type(module).__name__) for path, module in choice.paths_in(model)}
        in_scope = choice.paths_in_scope(list(modules.values()), config.scope)
        recorded = set()
        for module, (path, cls) in modules.items():
            allowed = path in in_scope
            allowed &= control.is_chosen(path, cls, variables.include, variables.exclude)
            listed = allowed and (not config.list or choice.matches_any(config.list, path, cls))
            role = Role(allowed, listed, listed and config.level != "L1")
            self._roles.set(module, role)
            if role.recorded and config.records("forward"):
                recorded.add(path)
        for name in config.list if config.level == "L0" else ():
            if not any(choice.module_test(name)(*module) for module in modules.values()):
                choice.warn_of_no_match("list", name, (path for path, _ in modules.values()))
        recorded = recorded or {""}  # record the root at least, since a pass needs a call
        dumper.attach(model)
        _reattach(model, models.Attachment(choice.ChosenBy(lambda path, cls: path in recorded)))

    def begin_unit(self, module: Module, name: str) -> None:
        self._units.append((module, models.attachments.get(module)))
        dumper.attach(module, name=name, as_unit=True)

    def end_unit(self) -> None:
        if self._units:
            _reattach(*self._units.pop())

    def close(self) -> None:
        while self._units:
            self.end_unit()
        for model in list(self._roots):
            _reattach(model, None)
        current_run().attached = bool(models.attached_to(current_run()))


def _reattach(module: Module, attachment: models.Attachment | None) -> None:
    """Unlike `dumper.detach`, this neither flushes nor mutes what LAYERDIFF_ENABLE records."""
    if attachment is None:
        models.attachments.pop(module)
    else:
        models.attachments.set(module, attachment)
    if (owner := models.known_owner(module)) is not None:
        owner.survey()
