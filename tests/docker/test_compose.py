"""What can be checked of the Compose file with no Docker engine."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import layerdiff_cli as cli
from tests.support.requirements import missing

REPOSITORY = Path(__file__).parents[2]


def compose_program():
    """Docker can be installed without its Compose plugin."""
    for program in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(program[0]):
            probe = subprocess.run([*program, "version"], capture_output=True)
            if probe.returncode == 0:
                return program
    return missing("Docker Compose", "Install Docker's plugin, or docker-compose from conda-forge.")


def compose_config(*flags, **variables):
    return subprocess.run(
        [*compose_program(), "--env-file", os.devnull, *flags, "config", "--format", "json"],
        cwd=REPOSITORY,
        env={"PATH": os.environ["PATH"], **variables},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def scaled():
    result = compose_config("--profile", "scale-out", POSTGRES_PASSWORD="p@ss/", S3_SECRET_KEY="k")
    return json.loads(result.stdout)["services"]


def test_there_is_no_default_password():
    result = compose_config()
    assert result.returncode != 0 and "POSTGRES_PASSWORD" in result.stderr


def test_by_default_one_server_keeps_its_frames_in_postgres():
    services = json.loads(compose_config(POSTGRES_PASSWORD="p").stdout)["services"]
    assert set(services) == {"server", "postgres"}
    assert services["server"]["environment"]["LAYERDIFF_S3_URL"] == ""


def test_all_servers_and_workers_share_one_store(scaled):
    first, *others = (scaled[name]["environment"] for name in ("server", "server2", "worker"))
    assert others == [first, first] and first["LAYERDIFF_S3_URL"].startswith("s3://")
    assert first["PGPASSWORD"] == scaled["postgres"]["environment"]["POSTGRES_PASSWORD"]


def test_only_the_servers_are_published_and_only_on_loopback(scaled):
    published = {
        name: each["ports"][0]["host_ip"] for name, each in scaled.items() if "ports" in each
    }
    assert published == {"server": "127.0.0.1", "server2": "127.0.0.1"}


def test_the_start_commands_are_ones_that_layerdiff_accepts(scaled):
    image = re.search(r"^CMD (.*)", (REPOSITORY / "Dockerfile").read_text(), re.MULTILINE)[1]
    for command in (json.loads(image), scaled["server2"]["command"], scaled["worker"]["command"]):
        program, verb, *flags = command
        _, unknown = cli.verb_parser(verb, cli.load_verb(verb)).parse_known_args(flags)
        assert (program, unknown) == ("layerdiff", [])
