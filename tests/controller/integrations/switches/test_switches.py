"""The switch collector's client, against the simulator's trays over real TLS."""

import asyncio
import contextlib
import json

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.common.config import check_config
from nvl.common.errors import BadInput
from nvl.common.nvl72 import places
from nvl.controller.config.http import verifying_context
from nvl.controller.config.switches import SwitchesConfig
from nvl.controller.integrations.switches import nvue
from nvl.controller.integrations.switches.collector import Switches
from nvl.controller.integrations.switches.nmx import Scrape
from nvl.controller.integrations.switches.rack import SwitchRack
from nvl.controller.integrations.switches.tray import SwitchTray
from nvl.controller.store.sqlite import SqliteStore
from nvl.controller.store.writer import Writer
from nvl.core.state.inputs import Report
from nvl.core.state.node import Hardware as NodeHardware
from nvl.core.state.policy import Policy
from nvl.sim import site, switches
from nvl.sim.hardware import Hardware
from nvl.sim.layout import SimDir


@pytest.fixture
async def rack(tmp_path):
    folder, trays = SimDir(tmp_path), {place: Hardware.running() for place in places(1)}
    config = site.write(folder, 1, None, [], switches=True).switches
    runner = await switches.serve(folder, trays)
    yield config, list(trays.values())
    await runner.cleanup()


def client(ca_file):
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=verifying_context(ca_file)))


async def poll(tray, ca_file):
    async with client(ca_file) as session:
        await tray.poll(session)
    return tray.answers


async def test_a_switch_from_another_authority_is_not_sent_the_login(rack, tmp_path):
    config, _ = rack
    answers = await poll(SwitchTray("r001-sw1", range(2), config), tmp_path / "pki/ca.crt")
    assert all("is not trusted" in answer.cause for answer in answers.values())


async def test_a_refused_login_is_not_tried_again_until_the_file_changes(rack):
    config, trays = rack
    tray, login = SwitchTray("r001-sw1", range(2), config), config.credentials_file.read_text()
    trays[0].switch_trouble = switches.SwitchTrouble.LOGIN
    await poll(tray, config.ca_file)
    trays[0].switch_trouble = None
    assert (await poll(tray, config.ca_file))["health"].cause == "it refused the login"

    config.credentials_file.write_text("monitor:wrong")
    await poll(tray, config.ca_file)
    config.credentials_file.write_bytes(f"\ufeff{login.strip()}\r\n\r\n".encode())
    assert (await poll(tray, config.ca_file))["health"] == (False, "OK")


async def test_bit_errors_count_when_they_rise_on_many_ports_of_a_chip(rack):
    config, trays = rack
    switches, blamed = SwitchRack(config.racks["r001"], config), []
    for count, recoveries in ((18, 5), (18, 5), (1, 9), (18, 12)):
        for gpu in (gpu for hardware in trays[:count] for gpu in hardware.gpus):
            gpu.recoveries[7] = recoveries
        async with client(config.ca_file) as session:
            await switches.poll(session)
        blamed.append([n for n, own in switches.readings().items() if own["telemetry"].is_faulty])
    assert (blamed, switches.problems()) == ([[], [], [], ["r001-sw4"]], {})


async def test_findings_reach_each_domain_of_a_chassis_and_follow_its_nodes(rack, tmp_path):
    async def nobody(*_):
        pass

    async def join(name, domain, serial="1"):
        await writer.apply(Report(name, "boot", NodeHardware(domain, chassis_serial=serial)))

    async def await_blamed(*domains):
        async with asyncio.timeout(30):
            while True:
                async with writer.reading() as cluster:
                    blamed = [r for r in cluster.racks.values() if "r001-sw1" in r.switch_findings]
                    if {r.id for r in blamed} == {*domains}:
                        return [len([*poller.view(cluster, r)]) for r in blamed]
                await asyncio.sleep(0.02)

    config, trays = rack
    trays[0].switch_trouble = switches.SwitchTrouble.FAN
    with contextlib.closing(SqliteStore(tmp_path / "test.db")) as store:
        writer = Writer(store, Policy(rack_names={"1": "r001", "2": "r002"}), notify=False)
        poller = Switches(writer)
        tasks = [asyncio.create_task(writer.run(nobody))]
        for node in (("n1", "a.1"), ("n2", "a.2"), ("n3", "b.1", "2")):
            await join(*node)
        tasks.append(
            asyncio.create_task(poller.run(config.model_copy(update={"poll_seconds": 0.1})))
        )
        try:
            assert await await_blamed("a.1", "a.2") == [9, 9]
            trays[0].switch_trouble = switches.SwitchTrouble.GARBAGE
            for name in ("n1", "n2"):
                await join(name, "a.3")
            assert await await_blamed("a.3") == [9]
            trays[0].switch_trouble = None
            await await_blamed()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def test_nvidias_own_sample(corpus):
    assert nvue.health((corpus / "nvml/nvue-system-health.json").read_bytes()) == (
        False,
        "OK",
    )


def scraped(body):
    scrape = Scrape()
    scrape.feed(body)
    scrape.finish()


WORDS = st.sampled_from(
    ["status", "issues", "issue", "link", "diagnostics", "acp1", "health", "0", "ok", "state", "up"]
)
JSON = st.recursive(st.none() | st.integers() | WORDS, lambda inner: st.dictionaries(WORDS, inner))
METRICS = st.text('Effective_BER{}="\\, 1e\n').map(lambda text: f"Link_Down{text}".encode())


@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()) | METRICS)
@pytest.mark.parametrize(
    "parse",
    [
        nvue.health,
        nvue.apps,
        nvue.partitions,
        nvue.host_name,
        scraped,
        lambda body: nvue.ports(body, 72),
    ],
)
def test_any_answer_is_understood_or_refused_with_a_printable_cause(parse, body):
    cause = "it was understood"
    try:
        parse(body)
    except ValueError as error:
        cause = str(error)
    assert cause
    assert cause.isprintable()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nvue_url": "http://{host}"}, "must start with https"),
        ({"nmxt_url": "http://switch:9352"}, "where a tray's name belongs"),
        ({"racks": {"r1": "sw[9-1]"}}, "racks.r1: bad hostlist"),
        ({"credentials_file": "empty"}, "must hold one line, USER:PASSWORD"),
    ],
)
def test_a_bad_setting_is_explained(tmp_path, change, message):
    (tmp_path / "login").write_text("monitor:secret")
    (tmp_path / "empty").touch()
    table = {"racks": {"r1": "sw[1-9]"}, "credentials_file": "login", **change}
    with pytest.raises(BadInput, match=message):
        check_config(table, SwitchesConfig, source="site.toml", folder=tmp_path)
