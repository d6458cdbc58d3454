"""Values are planted on a tray, and then looked for in the bytes of its capture."""

import base64
import ctypes
import errno
import json
import re
import uuid
from types import SimpleNamespace

import pytest

from nvl.agent.capture import file
from nvl.agent.capture.aliases import Aliases
from nvl.agent.capture.nvml_calls import record_nvml
from nvl.agent.capture.private_text import clean_lines
from nvl.agent.config import HostConfig
from nvl.agent.kernel import xid
from nvl.agent.nics.sysfs import SysfsFolder
from nvl.agent.survey import KernelLines, Sources
from nvl.sim.gpu_faults import xid_line
from nvl.sim.gpus import SimulatedNvml
from nvl.sim.system import SimulatedSystem
from tests.support.captures import PLACE, replayed, tray, verdicts
from tests.support.kernel_lines import NIC, WITHOUT_XID, published_cases
from tests.support.sysfs import plug_in, write_files, write_port, write_roce_port

HOST, DMI_SERIAL, VPD_SERIAL = "tray-kestrel7", "J7QX4K9", "MT2412XZ0B7R"
DMI_UUID = "4c4c4544-0051-3510-8052-b7c04f4a3933"
GUID, MAC, IB_GUID = "b83f:d203:00a6:7e52", "b8:3f:d2:a6:7e:53", bytes.fromhex("9c63c00300f1ab12")
GPU_UUID = SimulatedNvml(PLACE, None).nvmlDeviceGetUUID(0)
CLUSTER = uuid.uuid5(uuid.NAMESPACE_OID, PLACE.chassis_serial)
LINES = [
    f"NVRM: GPU at PCI:0008:01:00: {GPU_UUID}",
    f"NVRM: GPU Board Serial Number: {PLACE.board_serial(0)}",
    "NVRM: GPU Board Serial Number: 1329977001234",
    xid_line(0, 48, "pid=3141592, name=falcon egret, Ch 00000008"),
    f"NVRM: cluster {CLUSTER} of {PLACE.chassis_serial} on {HOST}, {DMI_SERIAL.lower()}",
    "NVRM: API mismatch: the client 'osprey-smi' (pid 2718281) has the version 580.95.05",
    f"{NIC} enx{MAC.replace(':', '')}: {MAC} 10.77.31.209 fd42:77aa::19c4 port guid 0xa1b2c3d4e5f6",
    "MCE: Killing heron_eval:1618033 due to hardware memory corruption fault at 7f00",
    "{1}[Hardware Error]:   serial number: 0x5eb1a7c3, 0x77d1e0f9",
    'audit: type=1400 name="/home/mallard/NVRM" comm="puffin"',
]
MOUNTS = (
    f"25 1 259:2 / / rw - ext4 /dev/mapper/{HOST}-root rw\n"
    "90 25 0:52 /wren /net/filer9/big\\040teal rw - nfs4 filer9.corp.example:/vol/avocet "
    "ro,addr=10.77.0.15,clientaddr=10.77.31.209\n"
    "91 25 0:53 / /home/grebe rw - nfs4 other-filer:/homes rw\n"
)
PLANTED = [
    *(HOST, DMI_SERIAL, VPD_SERIAL, DMI_UUID, GUID, MAC, IB_GUID.hex(), GPU_UUID[4:], str(CLUSTER)),
    *(PLACE.chassis_serial, PLACE.board_serial(0), PLACE.board_serial(2), "1329977001234"),
    *("3141592", "2718281", "1618033", "1414213", "falcon", "egret", "osprey", "heron", "puffin"),
    *("10.77.31.209", "10.77.0.15", "fd42:77aa", "a1b2c3d4e5f6", "5eb1a7c3", "77d1e0f9"),
    *("mallard", "wren", "teal", "filer9", "corp.example", "avocet", "grebe", "other-filer"),
    "kestrel",
]


class Nvml(SimulatedNvml):
    def nvmlDeviceGetComputeRunningProcesses(self, _gpu):
        return [SimpleNamespace(pid=1414213, usedGpuMemory=5)]

    def nvmlDeviceGetPlatformInfo(self, gpu, info):
        ctypes.memmove(ctypes.addressof(info._obj) + 4, IB_GUID, 8)
        return super().nvmlDeviceGetPlatformInfo(gpu, info)


class System(SimulatedSystem):
    def real_path(self, path):
        return "/net/filer9/big teal" if path == "/data" else path

    def mount_table(self):
        return MOUNTS


@pytest.fixture
def capture(tmp_path):
    sysfs = tmp_path / "kestrel/sys"
    write_roce_port(sysfs, f"rocex{GUID.replace(':', '')}", f"enx{MAC.replace(':', '')}")
    for number, mark in enumerate((b"", b"SMDL=SW_MNG")):
        write_port(sysfs, f"mlx5_{number}")
        write_files(sysfs, f"mlx5_{number}", {"node_guid": GUID, "fw_ver": "228.0.169.0"})
        card = plug_in(sysfs, f"mlx5_{number}", f"0000:0{number}:00.0")
        (card / "vpd").write_bytes(b"\x82\x90SN\x0c" + VPD_SERIAL.encode() + mark)
    (dmi := sysfs / "class/dmi/id").mkdir(parents=True)
    (dmi / "product_serial").write_text(f"{DMI_SERIAL}\n")
    (dmi / "product_uuid").write_text(f"{DMI_UUID}\n")

    def capture():
        recorded = record_nvml(Nvml(PLACE, tray()))
        planted = Sources(recorded, KernelLines(LINES), SysfsFolder(sysfs), System(tray()))
        return replayed(planted, tmp_path / "tray.json", HostConfig(mounts=("/data",)), [HOST])

    return capture


async def test_a_dead_mounts_server_is_not_named(tmp_path):
    class Dead(System):
        def space(self, path):
            if path.startswith("/net"):
                raise OSError(errno.ESTALE, "Stale file handle")
            return super().space(path)

    sources = Sources(
        record_nvml(Nvml(PLACE, tray())), KernelLines([]), SysfsFolder(tmp_path), Dead(tray())
    )
    seen = await replayed(
        sources, tmp_path / "tray.json", HostConfig(mounts=("/net/filer9/home",)), [HOST]
    )
    assert "mount_dead degraded" in verdicts(seen)
    assert "filer9" not in (tmp_path / "tray.json").read_text()


def spellings(value):
    bare = re.sub(r"[:-]", "", value)
    forms = [value.encode(), bare.encode()]
    if re.fullmatch(r"([0-9a-f]{2}){4,}", bare):
        forms.append(bytes.fromhex(bare))
    for form in forms:
        yield form
        yield form.hex().encode()
        yield json.dumps(form.decode("latin-1"))[1:-1].encode()
        yield str(list(form))[1:-1].encode()
        # What base64 makes of it at each of its three alignments.
        for cut in (form[start:] for start in range(3) if len(form) > 8):
            yield base64.b64encode(cut[: len(cut) // 3 * 3])


async def test_no_planted_value_is_in_the_file(capture, tmp_path):
    await capture()
    data = (tmp_path / "tray.json").read_bytes().lower()
    assert [v for v in PLANTED if any(form.lower() in data for form in spellings(v))] == []


async def test_replacements_agree_keep_their_shape_and_change_no_verdict(capture, tmp_path):
    seen = await capture()
    first, second, third, _ = seen["gpus"]
    assert first["serial"] == second["serial"] != third["serial"]
    assert re.fullmatch(r"\d{13}", first["serial"])
    assert re.fullmatch(r"[A-Z]\d[A-Z]{2}\d[A-Z]\d", seen["host_serial"])
    assert first["uuid"] == f"GPU-{uuid.UUID(first['uuid'][4:])}"
    assert (first["slot"], first["tray"]) == (PLACE.slot, PLACE.tray)
    lines = file.load(tmp_path / "tray.json").kernel_log.lines
    assert lines[0].endswith(first["uuid"])
    assert lines[1].endswith(first["serial"])
    assert f"{first['fabric']['cluster_uuid']} of {first['chassis_serial']}" in lines[4]
    # The card with the management mark is still left alone.
    ports = {port["device"][:5]: port["firmware"] for port in seen["ports"]}
    assert (len(seen["ports"]), ports) == (2, {"rocex": None, "mlx5_": "228.0.169.0"})
    assert verdicts(seen) == [
        "xid_48 degraded",
        "memory_uncorrected degraded",
        "disk_read_only degraded",
    ]


async def test_two_captures_of_one_tray_share_no_replacement(capture):
    one, other = await capture(), await capture()
    assert one["domain"] != other["domain"]
    assert one["gpus"][0]["serial"] != other["gpus"][0]["serial"]


@pytest.mark.parametrize("value", ["", "\n", "0", "0000:0000:0000:0000\n", str(uuid.UUID(int=0))])
def test_an_empty_value_stays_empty(value):
    assert Aliases().identifier(value) == value


def test_known_lines_stay_whole_even_on_a_host_named_after_a_driver():
    lines = [line for line in WITHOUT_XID if "(pid " not in line]
    assert clean_lines(lines, ["nvidia"], Aliases()) == lines


def test_published_lines_keep_their_meaning(corpus):
    for case in published_cases(corpus):
        if finding := xid.parse(case["line"]):
            (line,) = clean_lines([case["line"]], ["r001-n01"], Aliases())
            assert (xid.parse(line).key, xid.parse(line).summary) == (finding.key, finding.summary)
