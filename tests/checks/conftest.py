from tests.support.recorded import record  # noqa: F401
