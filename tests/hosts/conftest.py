from tests.installing.conftest import on_the_cpu_and_undone  # noqa: F401 - it is a fixture
