"""Sets deadlines on a model by signal, and prints how many never arrived.

python deadlines.py DEADLINES [PROCESSES]
"""

import itertools
import multiprocessing
import random
import signal
import sys
import traceback

import torch
from torch import nn

from layerdiff import dumper

KINDS = (TimeoutError, RuntimeError, ValueError, KeyboardInterrupt, type("Late", (Exception,), {}))
HUNG_SECONDS = 300


def count_lost(deadlines, seed):
    model = nn.Sequential(nn.Embedding(50, 16), *[nn.Linear(16, 16) for _ in range(20)])
    ids, fired, lost, draw = torch.randint(50, (2, 4)), [], 0, random.Random(seed)

    def expire(_, frame):
        fired.append(traceback.format_stack(frame, 6))
        raise kind("the deadline")

    signal.signal(signal.SIGALRM, expire)
    for kind in itertools.islice(itertools.cycle(KINDS), deadlines):
        fired.clear()
        try:
            signal.setitimer(signal.ITIMER_REAL, draw.uniform(0.0002, 0.004))
            while not fired:
                model(ids)
                dumper.dump("ids", ids)
                if draw.random() < 0.02:
                    dumper.flush(0)
            lost += 1
            print(f"{kind.__name__} was lost at:", *fired[0], sep="\n", file=sys.stderr)
        except kind:
            pass
    model(ids)
    dumper.flush()
    return lost


def main(deadlines, processes=1):
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        jobs = [pool.apply_async(count_lost, (deadlines // processes, n)) for n in range(processes)]
        print(sum(job.get(HUNG_SECONDS) for job in jobs))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
