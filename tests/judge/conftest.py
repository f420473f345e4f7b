import pytest

from tests.judge.bench import Bench


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("judge")) as running:
        yield running
