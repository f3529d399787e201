"""python -m benchmarks [NAME ...]: run the benchmarks one after another, on an idle machine."""

import subprocess
import sys

NAMES = [
    "overhead",
    "engine",
    "llama_cpp",
    "gpu",
    "peers",
    "compare",
    "server",
    "endless",
    "dashboard",
    "checks",
    "deployment",
    "causes",
    "accuracy",
]

chosen = sys.argv[1:] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"No benchmark is named {min(unknown)}. Use {', '.join(NAMES)}.")
for name in chosen:
    print(f"\n## {name}\n", flush=True)
    if status := subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]):
        sys.exit(status)
