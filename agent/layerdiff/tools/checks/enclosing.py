"""Which module an operator runs in. Reading the Python stack costs nothing for unchecked calls."""

from torch.nn import Module

from layerdiff.capture.model.inspection import calling_frames, locals_of


class Enclosing:
    def __init__(self, model: Module | None) -> None:
        self._model = model
        self._root: Module | None = None
        self._paths: dict[int, str] = {}

    def find(self) -> tuple[str, str]:
        """The innermost module's path from the outermost, and its class. Empty outside any."""
        modules = _modules_on_stack()
        for root in modules[::-1] if self._model is None else [self._model]:
            paths = self._paths_of(root, modules[0] if modules else root)
            for module in modules:
                if id(module) in paths:
                    return paths[id(module)], type(module).__name__
        return "", ""

    def _paths_of(self, root: Module, wanted: Module) -> dict[int, str]:
        if self._root is not root or id(wanted) not in self._paths:  # it may have been added since
            self._root = root
            self._paths = {id(module): path for path, module in root.named_modules()}
        return self._paths


def _modules_on_stack() -> list[Module]:
    """Innermost first."""
    modules = []
    for frame in calling_frames():
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name != "__init__":
            owner = locals_of(frame).get("self")
            if isinstance(owner, Module) and "_modules" in vars(owner):
                modules.append(owner)
    return modules
