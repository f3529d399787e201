"""The reproducer of a call that failed a check."""

from pathlib import Path

from layerdiff.rerun.call import Call, Products, name_outputs
from layerdiff.rerun.module_call import ModuleCall
from layerdiff.rerun.operator_call import OperatorCall
from layerdiff.rerun.reproducer import Source, write_reproducer

_BODY = """{setup}
with torch.no_grad():
    results = flat(run(*args, **kwargs)) or flat([args, kwargs])[{fallback}:]
got, expected = results[{index}].cpu().double(), saved["expected"].double()
width = expected.shape[-1] if expected.ndim else 1
got, expected = got.reshape(-1, width), expected.reshape(-1, width)
difference = torch.where(got == expected, 0, got - expected)
size = expected.nan_to_num(0, 0, 0).square().mean(1, keepdim=True).sqrt().clamp_min(1e-30)
overall = (difference / size).square().mean(1).sqrt().max()
peak = (difference / (expected.abs() + size)).abs().max()
error = torch.maximum(overall, peak / 5).item()
print({finding!r})
print(f"Now the worst row is off by {{error:.3g}}, and the limit is {limit:.3g}.")
sys.exit(0 if error <= {limit!r} else 1)
"""

_OPERATOR_USAGE = """    python replay.py [MODULE ...]

Each MODULE is imported first: name those that register the kernel."""
_OPERATOR_SETUP = """for name in sys.argv[1:]:
    importlib.import_module(name)
run = getattr(getattr(getattr(torch.ops, {0!r}), {1!r}), {2!r})"""
_MODULE_USAGE = """    python replay.py MODULE:FUNCTION

FUNCTION takes no arguments and returns the model, with its weights."""
_MODULE_SETUP = """if len(sys.argv) != 2 or ":" not in sys.argv[1]:
    print(__doc__)
    sys.exit(2)
run = find(sys.argv[1])().get_submodule({0!r})"""


def save_reproducer(
    folder: Path, call: Call, expected: Products, product: str, limit: float, finding: str
) -> Path:
    """Returns the new folder, inside `folder`."""
    outputs = [name for name in expected if name.startswith("output")]
    name = product if product in outputs else next(iter(expected))
    fallback = 0
    if isinstance(call, OperatorCall):
        usage, setup = _OPERATOR_USAGE, _OPERATOR_SETUP.format(*call.op.split("."))
        fallback = call.first_written()
    else:
        usage, setup = _MODULE_USAGE, _MODULE_SETUP.format(call.module)
    if isinstance(call, ModuleCall) and name in outputs:
        outputs = list(name_outputs(call.output)) or outputs
    index = outputs.index(name) if name in outputs else 0
    body = _BODY.format(setup=setup, finding=finding, index=index, fallback=fallback, limit=limit)
    label, tensors = call.op or call.module or call.cls, {"tensors": {"expected": expected[name]}}
    return write_reproducer(folder, label, Source(), (call.args, call.kwargs), usage, body, tensors)
