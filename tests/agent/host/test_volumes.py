import errno
import os
import subprocess
import threading

import pytest

from nvl.agent.config import HostConfig
from nvl.agent.host.system import LocalSystem, Space
from nvl.agent.host.volumes import Volume
from nvl.agent.host.watch import HostWatch
from nvl.agent.nics.sysfs import SysfsFolder
from nvl.common.config import check_config
from nvl.common.errors import BadInput
from tests.support.namespaces import ran_isolated

GIB = 2**30
ROOT = "25 1 259:2 / / rw,relatime shared:1 - ext4 /dev/nvme0n1p2 rw,errors=remount-ro\n"


class System:
    blocks = True

    def __init__(self, table=ROOT, space=None):
        self.table, self.left = table, space or Space(500 * GIB, 1000 * GIB, 10**6, 10**7)

    def space(self, path):
        if isinstance(self.left, int):
            raise OSError(self.left, os.strerror(self.left))
        return self.left

    def real_path(self, path):
        return path

    def mount_table(self):
        return self.table


def codes(volume, system):
    return [finding.code for finding in volume.check(system)]


def mount(path="/data"):
    return Volume(path, is_mount=True, must_be_writable=True)


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("/data rw - nfs4 files:/x rw", []),
        ("/data ro - nfs4 files:/x ro", ["disk_read_only"]),
        ("/data rw - ext4 /dev/sdb rw,emergency_ro", ["disk_read_only"]),
        ("/database rw - nfs4 files:/x rw", ["mount_missing"]),
        ("/data rw - autofs systemd-1 rw", ["mount_missing"]),
        ("/data rw - autofs systemd-1 rw\n91 90 0:53 / /data rw - lustre a@o2ib:/x rw", []),
    ],
)
def test_a_mount_is_judged_by_the_last_one_at_its_point(line, found):
    assert codes(mount(), System(f"{ROOT}90 25 0:52 / {line}\n")) == found


@pytest.mark.parametrize(
    ("error", "of_mount", "of_disk"),
    [
        (errno.ESTALE, ["mount_dead"], ["mount_dead"]),
        (errno.ENOENT, ["mount_missing"], []),
        (errno.EACCES, [], []),
    ],
)
def test_a_refusal_is_an_answer_and_a_disks_folder_may_be_absent(error, of_mount, of_disk):
    system = System(space=error)
    assert (codes(mount(), system), codes(Volume("/tmp"), system)) == (of_mount, of_disk)


def test_a_root_that_was_never_writable_is_no_fault_unless_the_kernel_made_it_so():
    immutable = "25 1 7:0 / / ro,relatime - squashfs /dev/loop0 ro\n"
    assert codes(Volume("/"), System(immutable, Space(0, GIB, 0, 100))) == []
    assert codes(Volume("/tmp"), System(ROOT.replace(" rw,errors", " ro,errors"))) == [
        "disk_read_only"
    ]


def test_a_disk_is_full_until_it_has_twice_the_limit_free():
    disk = Volume("/")
    steps = [(1.1, []), (0.9, ["disk_full"]), (1.9, ["disk_full"]), (2.1, []), (1.1, [])]
    for free, found in steps:
        assert codes(disk, System(space=Space(int(free * GIB), 1000 * GIB, 0, 0))) == found
    assert codes(disk, System(space=Space(GIB // 2, GIB, 5, 10**6))) == ["disk_full"]
    assert codes(disk, System(space=Space(GIB // 2, GIB, 0, 0))) == []


def test_real_file_systems(request, tmp_path):
    if ran_isolated(request):
        return
    folder, system = tmp_path / "my data", LocalSystem()
    volume = mount(str(folder))
    assert codes(volume, system) == ["mount_missing"]
    folder.mkdir()
    assert codes(volume, system) == ["mount_missing"]
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "scratch", folder], check=True)
    (tmp_path / "link").symlink_to(folder)
    assert codes(volume, system) == codes(mount(str(tmp_path / "link")), system) == []
    (folder / "big").write_bytes(bytes(2**20))
    assert codes(volume, system) == ["disk_full"]
    subprocess.run(["mount", "-o", "remount,ro,bind", folder], check=True)
    assert codes(volume, system) == ["disk_read_only"]
    assert codes(Volume(str(folder), is_mount=True, is_only_read=True), system) == []


async def test_a_mount_that_hangs_holds_up_one_thread_and_nothing_else(tmp_path):
    is_back, asked = threading.Event(), []

    class Hanging(System):
        def space(self, path):
            asked.append(path)
            assert path != "/home" or "91 25" in self.table or is_back.wait(60)
            return super().space(path)

    system = Hanging(ROOT + "90 25 0:52 / /home rw - nfs4 files:/home rw\n")
    config = HostConfig(disks=[], mounts=["/home", "/scratch"], timeout_seconds=0.2)
    watch = HostWatch(config, system, SysfsFolder(tmp_path), lambda: None)
    assert watch.unchecked == ["/home", "/scratch"]
    for _ in range(3):
        await watch.check([])
    found = {fault.part: fault.finding.code for fault in watch.faults()}
    assert found == {"/home": "mount_dead", "/scratch": "mount_missing"}
    assert asked.count("/home") == 1
    system.table = ROOT + "91 25 0:53 / /home rw - nfs4 other:/home rw\n"
    await watch.check([])
    assert [fault.part for fault in watch.faults()] == ["/scratch"]
    is_back.set()
    watch.close()


def test_paths_are_tidied_and_never_looked_at(tmp_path):
    def read(mounts):
        return check_config({"Mounts": mounts}, HostConfig, source="test", folder=tmp_path).mounts

    assert read("/no/such/, //home//x") == ("/no/such", "/home/x")
    with pytest.raises(BadInput, match="'home' is not a whole path"):
        read(["home"])
    with pytest.raises(BadInput, match="is several paths"):
        read(["/home, /scratch"])


def test_a_check_that_needs_a_shell_is_refused(tmp_path):
    with pytest.raises(BadInput, match="no shell runs it"):
        check_config({"check_command": "true && false"}, HostConfig, source="test", folder=tmp_path)
