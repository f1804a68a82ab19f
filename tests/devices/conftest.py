from tests.cli.conftest import wrong_depthwise  # noqa: F401
from tests.export.conftest import stand_in  # noqa: F401
