import pytest

from tests.support.rig import Rig


@pytest.fixture
async def rig(certified):
    yield (rig := Rig(certified))
    await rig.stop()
