"""A small inference process that knows nothing of layerdiff. It prints a digest of its outputs."""

import argparse
import hashlib
import logging
import os
import random
import resource
import sys
import threading
import time

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--passes", type=int, default=20)
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--fork", action="store_true")
parser.add_argument("--file-limit", type=int, help="writes beyond it fail, as on a full disk")
parser.add_argument("--interactive", action="store_true", help="one pass for each line of input")
args = parser.parse_args()
if args.file_limit:
    resource.setrlimit(resource.RLIMIT_FSIZE, (args.file_limit, args.file_limit))
logging.basicConfig(level=logging.DEBUG if args.threads == 1 else logging.WARNING)
torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)
model = torch.nn.Sequential(
    torch.nn.Embedding(50, 64), torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 50)
).eval()


def infer(ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).numpy().tobytes()


def serve():
    digest = hashlib.sha256()
    for _ in range(args.passes):
        digest.update(infer(random.choices(range(50), k=8)))
        time.sleep(0.03)  # so that the passes span several frames
    return digest.hexdigest()


if args.interactive:
    for _ in sys.stdin:
        infer([1, 2, 3])
        print("done", flush=True)
elif args.fork:
    serve()
    child = os.fork()
    serve()
    sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
else:
    others = [threading.Thread(target=serve) for _ in range(args.threads - 1)]
    for thread in others:
        thread.start()
    print(serve())
    for thread in others:
        thread.join()
