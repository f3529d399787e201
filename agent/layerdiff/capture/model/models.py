"""The root models of this process, and which of their modules are recorded."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from torch.nn import Module

from layerdiff.capture.model import anatomy, parallel
from layerdiff.capture.model.inspection import (
    attributes_of,
    calling_frames,
    config_of,
    locals_of,
    peek,
    uncompiled,
)
from layerdiff.capture.model.module_info import (
    UNRECORDED,
    ModuleInfo,
    parameter_names,
    positional_slots,
    uncompiled_path,
)
from layerdiff.capture.model.weight_watch import WeightWatch
from layerdiff.capture.state import control
from layerdiff.capture.state.control import is_chosen
from layerdiff.capture.state.run_state import RunState, default_run
from layerdiff.capture.state.weak import ByIdentity
from layerdiff_core.config.rules import Rules
from layerdiff_core.format.limits import storable
from layerdiff_core.notices import closest, warn_once, warning_of_errors

if TYPE_CHECKING:
    from layerdiff.capture.model.adapter import Adapter


_NEAREST_FRAMES = 24


class Attachment(NamedTuple):
    """What `dumper.attach` asked of a module and those inside it."""

    include: Rules | None = None
    exclude: Rules | None = None
    full: Rules | None = None
    name: str | None = None
    as_unit: bool = False
    run: RunState | None = None  # None means the default recorder


callbacks: list[Callable[[Module], None]] = []
attachments = ByIdentity[Attachment]()
owners = ByIdentity["Model"]()


class Model:
    """A root model and the facts about its modules. It keeps none of the host's objects alive."""

    def __init__(self, root: Module, adapter: "Adapter") -> None:
        self._root = weakref.ref(root)
        self.adapter = adapter
        self.notes: dict[str, Any] = {}  # the adapter's own
        self.muted = False  # by dumper.detach(model)
        self.has_state = any(True for _ in root.parameters()) or any(True for _ in root.buffers())
        self.infos = ByIdentity[ModuleInfo]()  # a running tape holds it, so it is never replaced
        self._announced = 0
        self._transient: set[type] = set()
        self.choice: control.Choice | None = None  # applied by the last complete survey
        self.survey()

    @property
    def root(self) -> Module:
        root = self._root()
        if root is None:
            raise ReferenceError("The model has been deleted.")
        return root

    @property
    def is_alive(self) -> bool:
        return self._root() is not None

    @property
    def run(self) -> RunState:
        """The state of the recorder that has this model."""
        attachment = attachments.get(self._root())
        return (attachment and attachment.run) or default_run()

    @property
    def name(self) -> str:
        """The class, numbered in order of first use, so that two runs of one program agree."""
        run = self.run
        if (name := run.model_names.get(self)) is None:
            cls = storable(type(self.root).__name__)[:900]
            run.model_counts[cls] += self.has_state  # a module with no weights gets no number
            count = run.model_counts[cls]
            name = f"{cls}#{count}" if self.has_state and count > 1 else cls
            run.model_names.set(self, name)
        return name

    @property
    def weights(self) -> WeightWatch:
        return self.run.weight_watches.of(self, lambda _: WeightWatch())

    def announce(self) -> None:
        while self._announced < len(callbacks):
            callback = callbacks[self._announced]
            self._announced += 1
            with warning_of_errors("on_model", f"Could not prepare {type(self.root).__name__}"):
                callback(self.root)

    def info(self, module: Module) -> ModuleInfo:
        """A module's facts. One that is not in `named_modules()` has no path, and is skipped."""
        info = self.infos.get(module)
        if info is None and type(module) not in self._transient:
            if any(part is module for part in self.root.modules()):  # added since the last survey
                self.survey()
            info = self.infos.get(module)
            if info is None and not module._parameters and not module._modules:
                self._transient.add(type(module))
            elif info is None:
                self.infos.set(module, UNRECORDED)
        return info or UNRECORDED

    def probe_info(self, module: Module) -> ModuleInfo:
        """A module's facts with the modules around it, whose calls compiled code hides."""
        info = self.info(module)
        if info.recorded and info not in self._probes:
            self._probes[info] = replace(info, enclosing=self._enclosing(info))
        return self._probes.get(info, info)

    def _enclosing(self, info: ModuleInfo) -> tuple[ModuleInfo, ...]:
        around = (self._implied.get(info.path[:at]) for at, c in enumerate(info.path) if c == ".")
        return tuple(filter(None, around))

    def survey(self) -> None:
        """Find the modules, and apply the rules now in force."""
        root = self.root
        choice = control.current(self.run)
        paths = {module: uncompiled_path(path) for path, module in root.named_modules()}
        parents = {child: module for module in paths for child in module.children()}
        infos = {m: self._info(m, path, parents.get(m), choice) for m, path in paths.items()}
        for module in paths:
            if attachment := attachments.get(module):
                _apply(attachment, module, infos)
        if halves := anatomy.encoder_and_decoder(root):
            for module in set(halves[0].modules()) - set(halves[1].modules()):
                infos[module].encoder = True
        for module, width in anatomy.logits_sources(root, paths):
            if infos[module].recorded:
                infos[module].logits_width = width
                break
        self.head_sizes = anatomy.head_sizes(paths)
        for module, info in infos.items():
            info.settle()
            self.infos.set(module, info)
            owner = owners.get(module)
            if owner is None or not owner.is_alive or owner.root in paths or module is root:
                owners.set(module, self)
        self._probes: dict[ModuleInfo, ModuleInfo] = {}
        self._implied = {
            info.path: replace(info, is_implied=True)
            for module, info in infos.items()
            if info.recorded
            and module._modules
            and inspect.getattr_static(type(module), "forward") is not Module.forward
        }
        for experts in filter(anatomy.runs_experts, paths):
            # Their operator calls these modules eagerly, even from compiled code.
            for part in experts.modules():
                infos[part].enclosing = self._enclosing(infos[experts])
        self.recorded_modules = sum(info.recorded for info in infos.values())
        if not self.recorded_modules:
            cls = type(root).__name__
            warn_once(cls, f"LAYERDIFF_INCLUDE and LAYERDIFF_EXCLUDE leave no module of {cls}.")
        elif self.has_state:
            _warn_of_idle_rules(choice.include, "LAYERDIFF_INCLUDE", paths)
            if attachment := attachments.get(root):
                _warn_of_idle_rules(attachment.include, "attach(include=...)", paths)
        self.choice = choice  # last, so that an interrupted survey is made again

    def _info(
        self, module: Module, path: str, parent: Module | None, choice: control.Choice
    ) -> ModuleInfo:
        cls = type(module).__name__
        return ModuleInfo(
            storable(path),
            storable(cls),
            recorded=is_chosen(path, cls, choice.include, choice.exclude)
            and uncompiled(module) is module
            and self.adapter.records(module),
            slots=positional_slots(parameter_names(module)),
            pairwise=anatomy.is_pairwise(path),
            per_head=not module._modules and bool(module._parameters or module._buffers),
            router=anatomy.is_router(path, module),
            whole=choice.full is not None and choice.full.matches(path, cls),
            sharding=parallel.sharding(module, path.rpartition(".")[2], parent),
        )


def _warn_of_idle_rules(rules: Rules | None, setting: str, paths: dict[Module, str]) -> None:
    modules = [(path, type(module).__name__) for module, path in paths.items()]
    for rule in rules.unmatched(modules) if rules else ():
        names = {name for path, cls in modules for name in (path.rpartition(".")[2], cls)}
        guess = closest(rule.rpartition(".")[2].rpartition(":")[2], names)
        message = f"{setting}: {rule!r} matches no module of {modules[0][1]}."
        warn_once(message, message + (f" Closest: {guess}." if guess else ""))


def known_owner(module: Module) -> Model | None:
    model = owners.get(module)
    return model if model is not None and model.is_alive else None


def outermost_owner(module: Module) -> Module:
    """The model whose method, such as `generate`, is calling this part of it."""
    for frame in calling_frames():
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            caller = locals_of(frame).get("self")
            if _holds(caller, module):
                module = cast(Module, caller)
    if config_of(module) is not None:
        module = _encoder_decoder_around(module)
    return uncompiled(module)


def _encoder_decoder_around(encoder: Module) -> Module:
    """Find an encoder's model among the callers' variables, for a hand-written decoding loop."""
    found = []
    for frame in islice(calling_frames(), _NEAREST_FRAMES):
        variables = locals_of(frame)
        attributes = attributes_of(variables.get("self"))
        found += [
            model
            for model in (*variables.values(), *attributes.values(), *frame.f_globals.values())
            if _holds(model, encoder) and peek(peek(model, "config"), "is_encoder_decoder") is True
        ]
    return max(found, key=lambda model: len(list(model.modules())), default=encoder)


def any_followed() -> bool:
    """Whether some recorder has a model, or takes every model."""
    run = default_run()
    return bool(attachments.by_id) or run.attached or run.follows_every_model()


def is_followed(module: Module) -> bool:
    if default_run().follows_every_model():
        return True
    model = known_owner(module)
    return model is not None and attachments.get(model.root) is not None


def attached_to(run: RunState) -> list[Module]:
    pairs = ((module, attachments.get(module)) for module in attachments.alive_keys())
    return [module for module, found in pairs if found and (found.run or default_run()) is run]


def _holds(model: object, module: Module) -> bool:
    is_built = issubclass(type(model), Module) and "_modules" in vars(model)
    return is_built and any(part is module for part in cast(Module, model).modules())


def _apply(attachment: Attachment, top: Module, infos: dict[Module, ModuleInfo]) -> None:
    for module in top.modules():
        info = infos[module]
        if attachment.as_unit:
            info.recorded = module is top
        elif attachment.include or attachment.exclude:
            info.recorded = is_chosen(info.path, info.cls, attachment.include, attachment.exclude)
        info.whole |= attachment.full is not None and attachment.full.matches(info.path, info.cls)
    if attachment.name is not None:
        infos[top].path = storable(attachment.name)
