import pytest

from tests.transport.cluster import RealCluster, SimCluster


@pytest.fixture(params=[True, False], ids=["revocable", "irrevocable"])
def sim(request):
    """A test that takes it must end with every page back, and no race."""
    cluster = SimCluster(request.param)
    yield cluster
    cluster.settle()


@pytest.fixture
def real():
    with RealCluster() as cluster:
        yield cluster
