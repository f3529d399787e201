"""Turns a missing optional package into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from layerdiff_core.errors import ConfigurationError

_EXTRAS = {
    "server": (
        "alembic",
        "anyio",
        "cachetools",
        "fastapi_offline",
        "fastapi",
        "plotly",
        "prometheus_client",
        "sqlalchemy",
        "starlette",
        "uvicorn",
    ),
    "postgres": ("psycopg",),
    "s3": ("boto3", "botocore"),
    "onnx": ("onnx", "onnxruntime"),
    "gguf": ("gguf",),
    "demo": ("torch", "transformers"),
}


@contextmanager
def explain_missing_extra(purpose: str, alternative: str = "") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        extra = next((name for name, members in _EXTRAS.items() if package in members), None)
        if extra is None:
            raise
        raise ConfigurationError(
            f"{purpose} needs {package}, which is not installed. Install the {extra} extra: "
            f'`pip install ".[{extra}]"` in the layerdiff checkout.{alternative}'
        ) from None
