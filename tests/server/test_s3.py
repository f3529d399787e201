import pytest
from sqlalchemy import func, select, update

from layerdiff_core.errors import LayerdiffError
from layerdiff_core.format.codec import encode_frame
from layerdiff_server.services import Services
from layerdiff_server.store.db import schema
from layerdiff_server.store.retention import retention
from layerdiff_server.store.store import Store
from tests.server.harness import Api, rich_frame
from tests.support.servers import send_frames

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket(seaweed, monkeypatch):
    for name, value in seaweed.aws_env.items():
        monkeypatch.setenv(name, value)
    return seaweed.new_url()


def test_frames_live_in_the_bucket_and_leave_with_their_run(
    seaweed, bucket, database_url, tmp_path
):
    with Api(Services(Store.open(tmp_path, database_url, bucket))) as api:
        frame = rich_frame("../private")
        send_frames(api, [frame, frame, rich_frame("kept")])
        with api.store.db.read() as connection:
            assert connection.scalar(select(func.count(schema.frames.c.data))) == 0
        assert api.ok("GET", f"runs/{frame.run.id}/tensors")["total"] == 2
        assert {"private" in key for key in seaweed.keys(bucket)} == {False}

        with api.store.db.write() as connection:  # an hour on, the duplicate's upload is swept
            connection.execute(update(schema.loose_objects).values(due_at=0))
        retention.sweep(api.store)
        assert len(seaweed.keys(bucket)) == 2

        api.ok("DELETE", f"runs/{frame.run.id}")
        send_frames(api, [frame])  # back again before the sweep, which must not take this copy
        retention.sweep(api.store)
        assert len(seaweed.keys(bucket)) == 2
        stored = api.get(f"/api/v1/runs/{frame.run.id}/frames/{frame.stream.id}/0")
        assert stored.content == encode_frame(frame)
        api.ok("POST", "prune", {"max_bytes": 0})
        assert seaweed.keys(bucket) == []


def test_a_frame_that_the_bucket_refuses_is_not_acknowledged(bucket, tmp_path, monkeypatch):
    with pytest.raises(LayerdiffError, match="s3://BUCKET"):
        Store.open(tmp_path, None, "frames")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with Api(Services(Store.open(tmp_path, None, bucket))) as api:
        assert api.get("/readyz").status_code == 503
        assert api.post("/api/v1/frames", content=encode_frame(rich_frame())).status_code == 503
        assert api.names() == []


def test_a_lost_object_is_no_outage_even_with_no_right_to_list(
    seaweed, bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", seaweed.key_without_list)
    with Api(Services(Store.open(tmp_path, None, bucket))) as api:
        assert api.get("/readyz").status_code == 200
        api.record("base")
        api.ok("PUT", "baseline", {"run": "base"})
        run = api.record("damaged")
        key = next(key for key in seaweed.keys(bucket) if run in key)
        seaweed.client.delete_object(Bucket="frames", Key=key)

        api.catch_up()
        counts = api.ok("GET", "regressions")
        assert (counts["pending"], counts["inconclusive"]) == (0, 1)
        assert key in api.refused(500, "GET", "compare", candidate="damaged")
        assert key in api.refused(410, "GET", "runs/damaged/health")
