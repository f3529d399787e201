"""A culprit's call, saved as its tensors, its weights and a script that rebuilds the module."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from layerdiff.capture.model.inspection import config_of, transformers_method
from layerdiff.capture.trace.boundaries import Boundary
from layerdiff.rerun.copies import has_own_operators
from layerdiff.rerun.reproducer import Source, write_reproducer

_WEIGHT_BYTES = 2 << 30
_USAGE = """\
    python replay.py                  # builds the module from its class, with the saved weights
    python replay.py MODULE:FUNCTION  # takes it, weights and all, from the model FUNCTION makes

Use the second form if the fault is in the weights, or in a patch that your program applies."""
_BODY = '''PATH = {path!r}
about = json.loads((here / "call.json").read_text())


def bare(entry):
    """Made without its constructor, whose arguments are not known."""
    module = torch.nn.Module.__new__(find(entry["class"]))
    torch.nn.Module.__init__(module)
    vars(module).update(entry["attributes"])
    module._parameters.update(dict.fromkeys(entry["weights"]))
    module._modules.update({{name: bare(child) for name, child in entry["children"].items()}})
    return module


def build():
    if about["config"] is None:
        module = bare(about["module"])
    else:
        model = find(about["root"])
        config = model.config_class.from_dict(about["config"])
        config._attn_implementation = about["attention"]
        with torch.device("meta"):
            module = model(config).get_submodule(PATH)
    for name, weight in load_file(here / "weights.safetensors").items():
        path, _, own = name.rpartition(".")
        holder = module.get_submodule(path)
        place = holder._parameters if own in holder._parameters else holder._buffers
        place[own] = weight.to(about["device"])
    return module.eval()


module = find(sys.argv[1])().get_submodule(PATH) if sys.argv[1:] else build()
with torch.no_grad():
    got = sum(part.double() for part in flat(module(*args, **kwargs))[: about["parts"]])
expected = saved["expected"].double()
got = got.cpu().reshape(-1, expected.shape[1])[saved["rows"]]
error = ((got - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)).max().item()
print(f"{{PATH}}: the worst row is off by {{error:.3g}}, and the limit is {{about['limit']:.3g}}.")
sys.exit(0 if error <= about["limit"] else 1)
'''


class _Source(Source):
    def __init__(self, layer: object) -> None:
        super().__init__()
        self._layer = layer

    def of(self, value: Any) -> str:
        layers = getattr(value, "layers", None) if hasattr(value, "get_seq_length") else None
        if layers is not None and isinstance(self._layer, int):
            keys = getattr(layers[self._layer], "keys", None) if self._layer < len(layers) else None
            if not isinstance(keys, Tensor) or not keys.numel():
                return "None" if not value.get_seq_length(self._layer) else super().of(value)
            return f"cache({self._layer}, {self.of(keys)}, {self.of(layers[self._layer].values)})"
        return super().of(value.detach() if isinstance(value, Tensor) else value)


def save_reproducer(folder: Path, call: Boundary, results: dict[str, Tensor], adds: bool) -> Path:
    """Return the new folder, inside `folder`. `set_limit` completes it."""
    assert call.arguments is not None
    path, root = call.info.path, call.tape.model.root
    module = root.get_submodule(path)
    source = _Source(
        next((n for m in module.modules() if (n := vars(m).get("layer_idx")) is not None), None)
    )
    held = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    weights = {name: w.dequantize() if has_own_operators(w) else w.detach() for name, w in held}
    if sum(weight.nbytes for weight in weights.values()) > _WEIGHT_BYTES:
        raise ValueError("its weights are too large")
    config = config_of(root) if hasattr(type(root), "config_class") else None
    to_dict = transformers_method(config, "to_dict")
    is_importable = type(root).__module__.startswith("transformers.")
    about = {
        "root": _class_name(root),
        "config": to_dict() if to_dict and is_importable and not _is_plain(module) else None,
        "attention": getattr(config, "_attn_implementation", None),
        "module": _described(module),
        "device": str(call.seen[0].tensor.device),
        "parts": 1 + adds,
    }
    tensors = {"tensors": results, "weights": weights}
    texts = {"call.json": json.dumps(about, indent=1, default=str)}
    body, label = _BODY.format(path=path), path or "root"
    return write_reproducer(folder, label, source, call.arguments, _USAGE, body, tensors, texts)


def set_limit(folder: Path, limit: float) -> None:
    about = json.loads((folder / "call.json").read_text())
    (folder / "call.json").write_text(json.dumps({"limit": limit} | about, indent=1))


def _is_plain(module: Module) -> bool:
    return all(type(part).__module__.startswith("torch.") for part in module.modules())


def _class_name(module: Module) -> str:
    return f"{type(module).__module__}:{type(module).__qualname__}"


def _described(module: Module) -> dict[str, object]:
    def is_plain(value: object) -> bool:
        items = value if isinstance(value, (tuple, list, torch.Size)) else [value]
        return all(item is None or type(item) in (bool, int, float, str) for item in items)

    own = vars(module).items()
    return {
        "class": _class_name(module),
        "attributes": {k: v for k, v in own if is_plain(v) and k not in vars(Module())},
        "weights": list(module._parameters),
        "children": {name: _described(child) for name, child in module.named_children()},
    }
