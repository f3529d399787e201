"""What other ways of recording every module cost, on the work that `overhead` times.

    python -m benchmarks.peers [--pairs N] [--msprobe-python PYTHON]

msprobe runs in an environment of its own. Without --msprobe-python, one is made in .venv-msprobe
with this environment's releases of torch and transformers.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks import workload
from benchmarks.workload import DECODE

ROOT = Path(__file__).parents[1]
MSPROBE = "mindstudio-probe==26.2.0"


def with_torch_save(model: Any, folder: Path) -> Callable[[], None]:
    """One file for each tensor that a module returns, as SGLang's dumper writes."""
    numbers = itertools.count()

    def save(module: torch.nn.Module, args: Any, output: Any) -> None:
        for value in output if isinstance(output, tuple) else [output]:
            if isinstance(value, torch.Tensor):
                torch.save(value, folder / f"{next(numbers)}.pt")

    def run() -> None:
        hooks = [module.register_forward_hook(save) for module in model.modules()]
        workload.serve(model, DECODE)
        for hook in hooks:
            hook.remove()

    return run


def with_msprobe(model: Any, folder: Path) -> Callable[[], None]:
    """Its leanest mode: statistics of modules only."""
    from msprobe.pytorch import PrecisionDebugger

    config = {"task": "statistics", "level": "L0", "dump_path": str(folder), "rank": [], "step": []}
    config["statistics"] = {"scope": [], "list": [], "data_mode": ["all"]}
    (folder / "config.json").write_text(json.dumps(config))
    debugger = PrecisionDebugger(config_path=str(folder / "config.json"))

    def next_step() -> None:
        debugger.stop()
        debugger.step()
        debugger.start(model=model)

    def run() -> None:
        debugger.start(model=model)
        workload.serve(model, DECODE, next_step)
        debugger.stop()

    return run


PEERS = {
    "torch.save": ("`torch.save` of each output", with_torch_save),
    "msprobe": ("msprobe, statistics at level L0", with_msprobe),
}


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=3, help="of alternating runs")
    parser.add_argument("--msprobe-python", help="of an environment that has msprobe")
    parser.add_argument("--here", choices=PEERS, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.here:
        print(f"\nResult: {_measure(options.here, options.pairs)}")
        return
    print("| Tool | 48-token prefill and 32 decode steps |\n|---|---|")
    for name, (title, _) in PEERS.items():
        python = (options.msprobe_python or _install_msprobe()) if name == "msprobe" else None
        command = [python or sys.executable, "-m", "benchmarks.peers", "--here", name]
        command.append(f"--pairs={options.pairs}")
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"The measurement of {name} failed:\n{done.stderr[-3000:]}")
        print(f"| {title} | {done.stdout.rpartition('Result: ')[2].splitlines()[0]} |", flush=True)


def _measure(name: str, pairs: int) -> str:
    # msprobe never takes its hooks off again, so the plain runs get a model of their own.
    plain, watched = workload.load_model(), workload.load_model()
    with tempfile.TemporaryDirectory() as folder:
        record = PEERS[name][1](watched, Path(folder))
        ratio = workload.alternate(lambda: workload.serve(plain, DECODE), record, pairs)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return f"{ratio}; {size / (pairs + 1) / sum(DECODE) / 1000:,.0f} KB a token"


def _install_msprobe() -> str:
    folder = ROOT / ".venv-msprobe"
    python = str(folder / "bin" / "python")
    if not folder.exists():
        venv.create(folder, with_pip=True)
    shared = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    subprocess.run([python, "-m", "pip", "install", "--quiet", MSPROBE, *shared], check=True)
    return python


if __name__ == "__main__":
    main(sys.argv[1:])
