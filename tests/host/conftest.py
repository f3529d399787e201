from tests.capture.conftest import llama  # noqa: F401
from tests.support.recorded import record  # noqa: F401
