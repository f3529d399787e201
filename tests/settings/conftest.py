from tests.support.notices import fresh_warnings  # noqa: F401
