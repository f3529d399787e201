"""Frames in S3-compatible storage. boto3 takes the endpoint and credentials from AWS_*."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlsplit

from layerdiff_server.errors import InvalidError, LostFrameError, UnavailableError

_PROBE = "readyz"
# Other providers, such as Google Cloud Storage, may reject the checksums that boto3 adds.
# These entries change only the default, so the user's variables and config file still apply.
_FEWER_CHECKSUMS = {
    name: (name, f"AWS_{name.upper()}", "when_required", None)
    for name in ("request_checksum_calculation", "response_checksum_validation")
}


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
            import botocore.session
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
        host = urlsplit(self._client.meta.endpoint_url).hostname or ""
        if not host.endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws")):
            session = botocore.session.Session(session_vars=_FEWER_CHECKSUMS)
            self._client = session.create_client("s3", config=config)

    def put(self, key: str, data: bytes) -> None:
        with self._reporting_outages():
            self._client.put_object(Bucket=self._name, Key=self._prefix + key, Body=data)

    def get(self, key: str, first: int | None = None) -> bytes:
        """The object, or so many of its first bytes."""
        if (data := self._find(key, first)) is not None:
            return data
        self.check()  # the refusal may have been of everything
        raise LostFrameError(
            f'The bucket has no readable object "{self._prefix}{key}", which held a frame. Restore '
            "it from a backup or delete the run, and check the bucket's lifecycle rules."
        )

    def delete(self, keys: Sequence[str]) -> None:
        # One at a time: providers disagree on the checksum that a batched delete needs.
        with self._reporting_outages():
            for key in keys:
                self._client.delete_object(Bucket=self._name, Key=self._prefix + key)

    def check(self) -> None:
        """Read one small object of our own. HeadBucket would need s3:ListBucket."""
        if self._find(_PROBE) is None:
            self.put(_PROBE, b"layerdiff")
            with self._reporting_outages():
                self._read(_PROBE)

    def _find(self, key: str, first: int | None = None) -> bytes | None:
        with self._reporting_outages():
            try:
                return self._read(key, first)
            except self._client.exceptions.ClientError as error:
                # Without s3:ListBucket, S3 answers AccessDenied for a key that does not exist.
                if error.response["Error"]["Code"] in ("NoSuchKey", "AccessDenied"):
                    return None
                raise

    def _read(self, key: str, first: int | None = None) -> bytes:
        span = {"Range": f"bytes=0-{first - 1}"} if first else {}
        found = self._client.get_object(Bucket=self._name, Key=self._prefix + key, **span)
        return bytes(found["Body"].read())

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
