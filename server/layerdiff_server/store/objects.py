"""Frames in S3-compatible storage. boto3 takes the endpoint and credentials from AWS_*."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlsplit

from layerdiff_server.errors import InvalidError, UnavailableError


class Bucket:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme != "s3" or not parts.netloc:
            raise InvalidError(
                "LAYERDIFF_S3_URL must look like s3://BUCKET/PREFIX. "
                "Give another provider's address in AWS_ENDPOINT_URL."
            )
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise UnavailableError(
                'S3 storage needs boto3. Install it with `pip install "layerdiff[s3]"`.'
            ) from None
        self._name = parts.netloc
        self._prefix = f"{parts.path.strip('/')}/".lstrip("/")
        config = Config(
            connect_timeout=5,
            retries={"mode": "standard", "max_attempts": 2},
            max_pool_connections=32,
        )
        self._client = boto3.session.Session().client("s3", config=config)

    def put(self, key: str, data: bytes) -> None:
        with self._reporting_outages():
            self._client.put_object(Bucket=self._name, Key=self._prefix + key, Body=data)

    def get(self, key: str) -> bytes:
        with self._reporting_outages():
            found = self._client.get_object(Bucket=self._name, Key=self._prefix + key)
            return bytes(found["Body"].read())

    def delete(self, keys: Sequence[str]) -> None:
        # One at a time: providers disagree on the checksum that a batched delete needs.
        with self._reporting_outages():
            for key in keys:
                self._client.delete_object(Bucket=self._name, Key=self._prefix + key)

    def check(self) -> None:
        with self._reporting_outages():
            self._client.head_bucket(Bucket=self._name)

    @contextmanager
    def _reporting_outages(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError) as error:
            raise UnavailableError(
                f'The bucket "{self._name}" cannot be used: {error}. '
                "Check that it exists, and the AWS_* variables of the server."
            ) from error
