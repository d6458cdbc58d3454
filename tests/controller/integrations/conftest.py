import pytest

from tests.support.in_process_controller import Rig


@pytest.fixture
async def rig(certified):
    yield (rig := Rig(certified))
    await rig.stop()
