"""A throwaway S3 server, SeaweedFS, with every port on loopback and telemetry off."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.requirements import missing
from tests.support.servers import wait_for

_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


class Seaweed:
    def __enter__(self):
        import boto3
        from botocore.config import Config

        if not (weed := shutil.which("weed")):
            missing("SeaweedFS", "Put `weed` on PATH; conda-forge has it as seaweedfs.")
        self._folder = Path(tempfile.mkdtemp(prefix="layerdiff-s3-"))  # short enough for sockets
        key, secret = uuid.uuid4().hex, uuid.uuid4().hex
        identity = {
            "name": "test",
            "credentials": [{"accessKey": key, "secretKey": secret}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        self.key_without_list = uuid.uuid4().hex  # with the same secret
        narrow = {
            "name": "objects-only",
            "credentials": [{"accessKey": self.key_without_list, "secretKey": secret}],
            "actions": ["Read", "Write"],
        }
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity, narrow]}))
        ports = _distinct_ports()
        command = [
            *(
                weed,
                "server",
                "-s3",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-s3.ip.bind=127.0.0.1",
            ),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.peers=none"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"),
            *(f"-dir={self._folder}", f"-s3.config={self._folder}/s3.json"),
            *(f"-{part}.localSocket={self._folder}/{part}.sock" for part in ("filer", "s3")),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        self.aws_env = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=endpoint,
            aws_access_key_id=key,
            aws_secret_access_key=secret,
            region_name="us-east-1",
            config=Config(proxies={}, retries={"total_max_attempts": 1}),
        )
        try:
            wait_for(self._takes_objects, "SeaweedFS to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._folder)

    def new_url(self):
        return f"s3://frames/{uuid.uuid4().hex}"

    def keys(self, url):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket="frames", Prefix=url.removeprefix("s3://frames/") + "/"
        )
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def _takes_objects(self):
        from botocore.exceptions import BotoCoreError, ClientError

        assert self.process.poll() is None, (self._folder / "log").read_text()[-2000:]
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket="frames")
            return self.client.put_object(Bucket="frames", Key="probe", Body=b"probe")
        except (BotoCoreError, ClientError):
            return False


def _distinct_ports():
    with ExitStack() as held:
        return {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in _PORTS
        }


@pytest.fixture(scope="session")
def seaweed():
    with Seaweed() as running:
        yield running
