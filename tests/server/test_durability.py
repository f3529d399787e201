"""Nothing that was acknowledged is lost, whichever process dies."""

from contextlib import closing

import pytest
from sqlalchemy import select

from layerdiff_server.store.db.database import Database
from layerdiff_server.store.db.schema import comparisons
from tests.server.senders import Senders, set_baseline
from tests.support.postgres import Postgres
from tests.support.servers import Server, Worker, wait_for

pytestmark = pytest.mark.slow


def leases(database_url):
    with closing(Database(database_url)) as database, database.read() as connection:
        return set(connection.scalars(select(comparisons.c.lease))) - {None}


def test_killing_the_server_again_and_again_loses_nothing(database_url, tmp_path):
    with Server(tmp_path / "server", env={"LAYERDIFF_DATABASE_URL": database_url}) as server:
        set_baseline(server)
        with Senders([server]) as senders:
            abandoned, kills = set(), 0
            while kills < 4 or not abandoned:  # at least one kill must land in a comparison
                senders.wait_for_progress()
                wait_for(lambda known=abandoned: leases(database_url) - known)
                server.kill()
                abandoned, kills = abandoned | leases(database_url), kills + 1
                server.start()
            senders.wait_for_progress()
        assert senders.retries
        senders.check_stored_exactly_once(server.http)
        senders.check_judged_in_the_background(server.http)
        assert "Traceback" not in server.log_text()


def test_the_server_outlives_crashes_of_postgres(tmp_path):
    with (
        Postgres(durable=True) as postgres,
        Server(tmp_path / "server", env={"LAYERDIFF_DATABASE_URL": postgres.new_url()}) as server,
    ):
        set_baseline(server)
        with Senders([server]) as senders:
            for _ in range(2):
                senders.wait_for_progress(4)
                postgres.crash()
                assert server.http.get("/healthz").status_code == 200
                for path in ("/readyz", "/api/v1/runs"):
                    response = server.http.get(path)
                    assert (response.status_code, response.headers["Retry-After"]) == (503, "2")
                postgres.start()
            senders.wait_for_progress()
        senders.check_stored_exactly_once(server.http)
        senders.check_judged_in_the_background(server.http)
        assert server.http.get("/readyz").status_code == 200
        assert "Traceback" not in server.log_text()


def test_two_servers_and_two_workers_share_postgres_and_s3(postgres, seaweed, tmp_path):
    database_url, bucket = postgres.new_url(), seaweed.new_url()
    env = {"LAYERDIFF_DATABASE_URL": database_url, "LAYERDIFF_S3_URL": bucket, **seaweed.aws_env}
    with (
        Server(tmp_path / "a", "--no-worker", env=env) as doomed_server,
        Server(tmp_path / "b", "--no-worker", env=env) as server,
        Worker(tmp_path / "c", env=env) as doomed_worker,
        Worker(tmp_path / "d", env=env) as worker,
    ):
        set_baseline(doomed_server)
        with Senders([doomed_server, server]) as senders:
            senders.wait_for_progress()
            # One worker holds one background job at a time, so two leases mean both are at work.
            wait_for(lambda: len(leases(database_url)) == 2)
            doomed_server.kill()
            doomed_worker.kill()
            senders.wait_for_progress()
        senders.check_stored_exactly_once(server.http)
        senders.check_judged_in_the_background(server.http)
        assert len(seaweed.keys(bucket)) >= sum(map(len, senders.acknowledged.values()))
        assert worker.stop() == 0
        assert "Traceback" not in server.log_text() + worker.log_text()
