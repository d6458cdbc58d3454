import pytest

from tests.support.archive_rig import ArchiveRig


@pytest.fixture
def rig(tmp_path):
    return ArchiveRig(tmp_path)
