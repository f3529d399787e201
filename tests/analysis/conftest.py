import itertools

import pytest

from tests.support import forked


@pytest.fixture
def record(tmp_path):
    numbers = itertools.count()
    return lambda work, **variables: forked.record(
        tmp_path / f"run-{next(numbers)}", work, **variables
    )
