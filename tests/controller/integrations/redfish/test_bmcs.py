"""The BMC collector and the real core, against a real tray's answers and against an emulator."""

import asyncio
import base64
import contextlib
import gzip
import json
import ssl
import subprocess
from dataclasses import replace

import bcrypt
import pytest
from aiohttp import web
from structlog.testing import capture_logs

from nvl.common.errors import BadInput
from nvl.controller.integrations.devices import Device, DeviceError, new_session
from nvl.controller.integrations.redfish.client import Bmc
from nvl.controller.integrations.redfish.collector import Bmcs
from nvl.core.state import inputs
from nvl.core.state.hardware import Gpu
from nvl.core.state.node import Power
from tests.support import depth
from tests.support.free_ports import free_port
from tests.support.lab import BIN
from tests.support.servers import is_listening
from tests.support.waiting import eventually

HOST, BOARD = "/redfish/v1/Systems/System_0", "/redfish/v1/Systems/HGX_Baseboard_0"
DETECTORS = "/redfish/v1/Chassis/Chassis_0/ThermalSubsystem/LeakDetection/LeakDetectors"
WET = f"{DETECTORS}/Chassis_0_LeakDetector_1_ColdPlate"
SERIAL, PASSWORD, NODE = "1643024000315", "s3cret-pa55", "r1-n01"


class Tray:
    """Serves the resources as they are, unless it is given a trouble."""

    def __init__(self, resources):
        self.resources, self.trouble, self.asked, self.commands = resources, None, [], []

    async def answer(self, request):
        self.asked.append(request.path)
        login = base64.b64decode(request.headers["Authorization"].split()[1]).decode()
        if self.trouble == "login" or login != f"nvl:{PASSWORD}":
            raise web.HTTPUnauthorized
        if self.trouble == "slow":
            await asyncio.sleep(3)
        if self.trouble == "redirect":
            raise web.HTTPFound(HOST)
        if isinstance(self.trouble, bytes):
            return web.Response(body=self.trouble)
        if request.method == "POST":
            self.commands.append((request.path, await request.json()))
            return web.Response(status=204)
        if request.path not in self.resources:
            raise web.HTTPNotFound
        return web.json_response(self.resources[request.path])


def made_up_tray():
    action = {"#ComputerSystem.Reset": {"target": f"{HOST}/Actions/ComputerSystem.Reset"}}
    return {
        "/redfish/v1/Systems": {"Members": [{"@odata.id": BOARD}, {"@odata.id": HOST}]},
        HOST: {"PowerState": "On", "Boot": {}, "Actions": action},
        BOARD: {"PowerState": "Off", "SerialNumber": SERIAL},
    }


@pytest.fixture
def real_tray(corpus):
    return json.loads(gzip.decompress((corpus / "redfish/gb200.json.gz").read_bytes()))


class Site:
    def __init__(self, rig, stack):
        self.rig, self._stack = rig, stack
        (rig.folder / "login").write_text(f"nvl:{PASSWORD}\r\n")
        self.port = free_port()
        self.url = f"https://localhost:{self.port}"
        self.table = {"urls": {NODE: self.url}, "credentials_file": "login"}
        self.table |= {"ca_file": "pki/ca.crt", "poll_seconds": 0.2}

    async def serve(self, resources):
        tray, app = Tray(resources), web.Application()
        app.router.add_route("*", "/{path:.*}", tray.answer)
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        tls, keys = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.rig.folder / "controller"
        tls.load_cert_chain(keys / "tls.crt", keys / "tls.key")
        await web.TCPSite(runner, "127.0.0.1", self.port, ssl_context=tls).start()
        return tray

    async def start(self, facts=None, twin=False, silence_seconds=3600, **keys):
        rig, table = self.rig, self.table | keys
        await rig.start([3], bmc=table, silence_seconds=silence_seconds)
        for name in [NODE, "r1-n03"][: 1 + twin]:
            node = rig.nodes[name]
            node.hardware = replace(node.hardware, **facts or {"gpus": (Gpu(0, serial=SERIAL),)})
        await rig.report(*rig.nodes)
        self.bmcs = Bmcs(rig.writer)
        rig.run_beside(self.bmcs.run(rig.config(bmc=table).bmc))
        return await eventually(lambda: self.bmcs.of(NODE))

    async def client(self):
        session = new_session(self.rig.folder / "pki/ca.crt", 30)
        self._stack.push_async_callback(session.close)
        return Bmc(session, self.url, Device(self.rig.folder / "login"))

    async def fail_and_lose(self):
        await self.rig.fail(NODE)
        await self.rig.put(inputs.Disconnected(NODE))


@pytest.fixture
async def site(rig):
    async with contextlib.AsyncExitStack() as stack:
        yield Site(rig, stack)


async def test_a_real_tray_gives_its_power_leaks_and_firmware(site, real_tray):
    tray = await site.serve(real_tray)
    bmc = await site.start()
    await eventually(lambda: bmc.firmware and bmc.view().leak_detectors)
    assert (bmc.power, bmc.problem) == (Power.ON, "")
    assert [word for _, word in sorted(bmc.view().leak_detectors.items())] == [
        "ok",
        "ok",
        "leak",
        "ok",
    ]
    assert (len(bmc.firmware), bmc.firmware["HGX_FW_GPU_1"]) == (30, "97.00.72.00.00")

    (alarm,) = await eventually(lambda: site.rig.told("facility_alarm"))
    assert "LeakDetector_1_ColdPlate" in alarm.evidence
    real_tray[WET]["DetectorState"] = "OK"
    await eventually(lambda: "unknown" in bmc.view().leak_detectors.values())
    assert not site.rig.told("facility_cleared")
    real_tray[WET]["Status"]["State"] = "Enabled"
    await eventually(lambda: site.rig.told("facility_cleared"))

    await site.rig.submit("train", 1)
    await site.rig.put(inputs.Disconnected(NODE))
    real_tray[HOST]["PowerState"] = "Off"
    await eventually(lambda: site.rig.told("member_swapped"))
    assert tray.commands == []


async def test_a_real_tray_is_power_cycled_by_its_host_system(site, real_tray):
    tray, bmc, models = await site.serve(real_tray), await site.client(), {}
    uuid = real_tray[HOST]["UUID"]
    for ids in ({SERIAL}, {uuid}):
        await bmc.reset(*await bmc.prepare_reset(ids, is_cycle=True))
    command = f"{HOST}/Actions/ComputerSystem.Reset", {"ResetType": "PowerCycle"}
    assert tray.commands == [command] * 2
    await bmc.leaks(models)
    tray.asked.clear()
    assert len((await (await site.client()).leaks(models)).are_wet) == 4
    assert len(tray.asked) == 6


@pytest.mark.parametrize("under", ["ThermalSubsystem/LeakDetection/LeakDetectors", "LeakDetectors"])
async def test_no_detector_hides_another(site, under):
    root = "/redfish/v1/Chassis"
    states = {"A": "Critical", "B": "OK", "C": None, "D": "Absent"}
    resources = {root: {"Members": [{"@odata.id": f"{root}/{name}"} for name in states]}}
    for name, state in states.items():
        resources[f"{root}/{name}/{under}"] = {"Members": [{"@odata.id": f"{root}/{name}/0"}]}
        resources[f"{root}/{name}/0"] = {"DetectorState": state or 500}
    await site.serve(resources)
    are_wet, problem = await (await site.client()).leaks({})
    assert (are_wet, "DetectorState" in problem) == ({"A/0": True, "B/0": False, "C/0": None}, True)


def _elsewhere(resources):
    resources["/redfish/v1/Systems"]["Members"][0]["@odata.id"] = "@elsewhere.invalid/redfish/v1"
    resources[BOARD]["SerialNumber"] = ""


TROUBLES = {
    "slow": ("slow", "no answer"),
    "login": ("login", "refused the login"),
    "redirect": ("redirect", "HTTP 302"),
    "garbage": (b"\x1b[2J<html>\xff", "cannot be parsed"),
    "empty": (b"{}", "cannot be parsed"),
    "another-tray": (lambda r: r[BOARD].update(SerialNumber="1643024000999"), "serial number"),
    "odd-state": (lambda r: r[HOST].update(PowerState="off?"), "does not say"),
    "link-elsewhere": (_elsewhere, "no path of a Redfish service"),
}


@pytest.mark.parametrize(("trouble", "said"), TROUBLES.values(), ids=TROUBLES)
async def test_a_bmc_in_trouble_is_unknown_and_is_sent_no_command(site, trouble, said):
    tray = await site.serve(made_up_tray())
    bmc = await site.start(timeout_seconds=2)
    await eventually(lambda: bmc.power is Power.ON)
    client = await site.client()
    assert await client.power({SERIAL}) is Power.ON
    with capture_logs() as logged:
        tray.resources[HOST]["PowerState"] = "Off"
        trouble(tray.resources) if callable(trouble) else setattr(tray, "trouble", trouble)
        await eventually(lambda: said in site.bmcs.problem)
        await site.rig.put(inputs.Disconnected(NODE))
        await bmc.ask_power()
        await site.rig.put(inputs.Heartbeat("r1-n02"))
    assert (bmc.power, site.rig.told("node_down")) == (Power.UNKNOWN, [])
    assert logged
    assert PASSWORD not in f"{logged} {site.bmcs.problem}"
    if trouble != "slow":
        for is_cycle in (True, False):
            with pytest.raises(DeviceError):
                await client.reset(*await client.prepare_reset({SERIAL}, is_cycle=is_cycle))
    assert tray.commands == []


async def test_a_refused_login_is_not_tried_again_until_it_changes(site):
    tray, bmc = await site.serve(made_up_tray()), await site.client()
    (site.rig.folder / "login").write_text("nvl:wrong")
    for _ in range(3):
        with pytest.raises(DeviceError, match="login"):
            await bmc.power({SERIAL})
    assert len(tray.asked) == 1
    (site.rig.folder / "login").write_text(f"nvl:{PASSWORD}")
    assert await bmc.power({SERIAL}) is Power.ON


async def test_an_untrusted_certificate_is_sent_no_login(site):
    tray = await site.serve(made_up_tray())
    await site.start(ca_file=None)
    await eventually(lambda: "not trusted" in site.bmcs.problem)
    assert tray.asked == []


async def test_an_alert_fires_only_while_no_bmc_at_all_can_be_read(site):
    tray = await site.serve(made_up_tray())
    tray.trouble = b"{}"
    await site.start(urls={NODE: site.url, "r1-n02": site.url}, poll_seconds=0.1)
    (fired,) = await eventually(lambda: site.rig.told("alert_fired"))
    assert "BmcsUnreadable" in fired.message
    tray.trouble = None
    await eventually(lambda: site.rig.told("alert_resolved"))
    tray.asked.clear()
    await eventually(lambda: tray.asked.count(HOST) > 3)
    assert "r1-n02" in site.bmcs.problem
    assert site.rig.told("alert_fired") == [fired]


async def test_a_serial_number_that_two_nodes_have_proves_nothing(site):
    tray = await site.serve(made_up_tray())
    await site.start(twin=True)
    await eventually(lambda: "no serial number of its own" in site.bmcs.problem)
    assert tray.asked == []
    twin = site.rig.nodes["r1-n03"]
    twin.hardware = replace(twin.hardware, gpus=(Gpu(0, serial="1643024000999"),))
    await site.rig.report(twin.name)
    await eventually(lambda: site.bmcs.of(NODE).power is Power.ON)


async def test_a_bmc_that_calls_a_working_node_off_is_not_believed_later(site):
    tray = await site.serve(made_up_tray())
    tray.resources[HOST]["PowerState"] = "Off"
    bmc = await site.start()
    while not bmc.problem:
        await site.rig.put(inputs.Heartbeat(NODE))
        await asyncio.sleep(0.1)
    await site.rig.put(inputs.Disconnected(NODE))
    await bmc.ask_power()
    await site.rig.put(inputs.Heartbeat("r1-n02"))
    assert (bmc.power, site.rig.told("node_down")) == (Power.UNKNOWN, [])


async def test_a_node_whose_stream_stays_open_is_asked_about_when_it_misses_a_heartbeat(site):
    tray = await site.serve(made_up_tray())
    await site.start(silence_seconds=1, poll_seconds=3600)
    tray.resources[HOST]["PowerState"] = "Off"
    await eventually(lambda: site.rig.told("node_down"))


async def test_a_node_whose_stream_closes_is_asked_about_long_before_its_next_poll(site):
    tray = await site.serve(made_up_tray())
    await site.start(poll_seconds=3600)
    tray.resources[HOST]["PowerState"] = "Off"
    await site.rig.put(inputs.Disconnected(NODE))
    await eventually(lambda: site.rig.told("node_down"))


async def test_sushys_emulator_is_power_cycled(site, tmp_path):
    depth.skip_if_fast()
    uuid, keys = "27946b59-9e44-4fa7-8e91-f3527a1ef094", site.rig.folder / "controller"
    (tmp_path / "users").write_bytes(b"nvl:" + bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)))
    systems = [
        {"uuid": each, "name": each[:8], "power_state": "On", "nics": []}
        for each in ("11111111-9e44-4fa7-8e91-f3527a1ef094", uuid)
    ]
    (tmp_path / "sushy.conf").write_text(
        f"SUSHY_EMULATOR_FAKE_SYSTEMS = {systems}\n"
        f"SUSHY_EMULATOR_STATE_DIR = '{tmp_path}/sushy'\n"
        f"SUSHY_EMULATOR_AUTH_FILE = '{tmp_path}/users'\n"
    )
    command = [BIN / "sushy-emulator", "--fake", "--config", tmp_path / "sushy.conf"]
    command += ["-i", "127.0.0.1", "-p", str(site.port)]
    command += ["--ssl-certificate", keys / "tls.crt", "--ssl-key", keys / "tls.key"]
    with (tmp_path / "log").open("w") as log:
        emulator = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        await eventually(lambda: is_listening("127.0.0.1", site.port))
        bmc = await site.start(
            {"host_uuid": uuid.upper()},
            silence_seconds=1,
            power_cycle=True,
            power_cycle_after_seconds=0,
        )
        await site.fail_and_lose()
        await eventually(lambda: bmc.power is Power.OFF)
        await eventually(lambda: bmc.power is Power.ON)
    finally:
        emulator.kill()
        emulator.wait()
    assert (tmp_path / "log").read_text().count(f"POST /redfish/v1/Systems/{uuid}/Actions") == 1
    assert site.rig.told("repair_started")
    assert not site.rig.told("node_down")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"url": "http://{node}-bmc"}, "https://"),
        ({"url": "https://bmc"}, "{node}"),
        ({"url": "https://root:hunter2@{node}-bmc"}, "credentials_file"),
        ({"urls": {}}, "where the BMCs are"),
    ],
)
async def test_a_bad_table_is_refused(site, keys, said):
    with pytest.raises(BadInput) as raised:
        site.rig.config(bmc=site.table | keys)
    assert said in str(raised.value)
    assert "hunter2" not in str(raised.value)
