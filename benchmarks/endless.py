"""A run that never ends, under retention, with the server killed halfway.

    python -m benchmarks.endless [TOKENS]

The server compares the run with a baseline as it arrives. The model has 13 modules.
"""

import re
import sys
import tempfile
from pathlib import Path

from tests.support.postgres import Postgres
from tests.support.servers import Server, wait_for
from tests.support.synthetic import synthetic_frames, traffic

PER_FRAME, MAX_BYTES, ROUNDS = 250, 100 << 20, 10
SHAPE = {"modules": 13, "tokens": PER_FRAME, "per_frame": PER_FRAME}


def stored_frames(server: Server) -> list[dict[str, int]]:
    frames: list[dict[str, int]] = []
    while page := server.http.get(
        f"/api/v1/runs/live/frames?limit=1000&offset={len(frames)}"
    ).json()["items"]:
        frames += page
    return frames


def resident_megabytes(server: Server) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) >> 10


def main(tokens: int = 1_000_000) -> None:
    per_round = tokens // PER_FRAME // ROUNDS
    frames = traffic("live", per_round * ROUNDS, {}, **SHAPE)
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres(durable=True) as postgres,
        Server(Path(folder, "store"), env={"LAYERDIFF_DATABASE_URL": postgres.new_url()}) as server,
    ):
        server.send(synthetic_frames("base", **SHAPE))
        server.http.put("/api/v1/baseline", json={"run": "base"}).raise_for_status()
        print("| Tokens | Server, MB | Frames stored | Acknowledged and lost |\n|---|---|---|---|")
        for done in range(1, ROUNDS + 1):
            server.send(next(frames) for _ in range(per_round))
            if done == ROUNDS // 2:
                server.kill()
                server.start()
            sent = set(range((done - 1) * per_round, done * per_round))
            lost = sent - {frame["seq"] for frame in stored_frames(server)}
            wait_for(lambda: not server.http.get("/api/v1/regressions").json()["pending"])
            server.http.post("/api/v1/prune", json={"max_bytes": MAX_BYTES}).raise_for_status()
            cells = done * per_round * PER_FRAME, resident_megabytes(server)
            cells += len(stored_frames(server)), len(lost)
            print("| " + " | ".join(f"{cell:,}" for cell in cells) + " |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
