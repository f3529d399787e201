"""Names for the inputs and outputs of calls, on which the agent and the analysis agree."""


def place_of(module: str, kind: str, parent_module: str, parent_place: str) -> str:
    """The module's path or, for an instance that is shared, its path under this caller."""
    if kind in ("dump", "backward") or not parent_place:
        return module
    if module.startswith(parent_module + "."):
        return parent_place + module[len(parent_module) :]
    return f"{parent_place}.{module.rpartition('.')[2] if kind == 'module' else module}"


def site_key(root: str, place: str, ordinal: int, is_output: bool, slot: str) -> str:
    return f"{root}|{place}|{ordinal}|{'output' if is_output else 'input'}|{slot}"
