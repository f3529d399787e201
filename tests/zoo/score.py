"""Score layerdiff on the zoo: every fault blamed on exactly its modules, every healthy run cleared.

    python score.py [WORD ...]    # only the cases whose arguments contain a WORD

Run it with the Python that has layerdiff and transformers installed.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

RUN = Path(__file__).with_name("run.py")
LAYERDIFF = Path(sys.executable).with_name("layerdiff")

# Candidates, as arguments to run.py. Each is compared with a float32 run of its own schedule
# if that is greedy, else with the default run.
HEALTHY = [
    "",
    "--attention eager --schedule whole",
    "--dtype float16",
    "--dtype bfloat16",
    "--dtype bfloat16 --attention eager --schedule chunked",
    "--dtype bfloat16 --schedule greedy",
]
FAULTY = [
    *(
        f"--dtype bfloat16 --fault {name}"
        for name in (
            "norm_eps wrong_activation attention_scale rope_theta stale_kv_at_decode "
            "all_zero_output dropped_k_tile one_bad_row int4_weight overflow residual_scale "
            "shifted_channels two_faults"
        ).split()
    ),
    "--fault silent_downcast --attention eager",
    "--dtype float16 --fault small_gain",
    "--dtype bfloat16 --fault wrong_activation --layer 22 --schedule greedy",
]


class Store:
    """Records runs of one script into a scratch store, and compares them."""

    def __init__(self, script, folder):
        self.script = script
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("LAYERDIFF_")}
        self.env |= {"LAYERDIFF_DIR": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
        self.runs = 0

    def record(self, arguments):
        self.runs += 1
        name = f"run-{self.runs}"
        done = subprocess.run(
            [sys.executable, self.script, *arguments.split()],
            env=self.env | {"LAYERDIFF_ENABLE": "1", "LAYERDIFF_RUN": name},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{arguments}: the workload failed\n{done.stderr[-2000:]}")
        return name, json.loads(done.stdout.splitlines()[-1])["culprits"]

    def compare(self, baseline, candidate):
        command = [LAYERDIFF, "compare", baseline, candidate, "--json"]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        if not done.stdout.strip():
            sys.exit(f"compare printed nothing\n{done.stderr[-2000:]}")
        return json.loads(done.stdout)


def is_right(report, planted):
    if not planted:
        return report["verdict"] in ("identical", "within_noise") and not report["culprits"]
    blamed = {culprit["module"] for culprit in report["culprits"]}
    return report["verdict"] == "regression" and blamed == set(planted)


def score(script, cases):
    """Run (baseline arguments, candidate arguments) pairs and return an exit status."""
    right = 0
    with tempfile.TemporaryDirectory() as folder:
        store, baselines = Store(script, folder), {}
        for baseline, candidate in cases:
            if baseline not in baselines:
                baselines[baseline], _ = store.record(baseline)
            name, planted = store.record(candidate)
            report = store.compare(baselines[baseline], name)
            ok = is_right(report, planted)
            right += ok
            blamed = [culprit["module"] for culprit in report["culprits"]]
            label = candidate or "(rerun)"
            print(
                "ok   " if ok else "WRONG", label, "->", report["verdict"], blamed[:4], flush=True
            )
    print(f"{right} of {len(cases)} right")
    return 0 if cases and right == len(cases) else 1


if __name__ == "__main__":
    words = sys.argv[1:] or [""]
    chosen = [case for case in HEALTHY + FAULTY if any(word in case for word in words)]
    pairs = [("--schedule greedy" if "greedy" in case else "", case) for case in chosen]
    sys.exit(score(RUN, pairs))
