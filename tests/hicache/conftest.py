import pytest

from kvcache import HostDevice
from tests.hicache.rig import Rig


@pytest.fixture
def device():
    with HostDevice() as device:
        yield device


@pytest.fixture
def rig(device):
    return Rig(device)
