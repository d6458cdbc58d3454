"""What is made of a rack's answers, in the shapes that real trays give them, over real TLS."""

import ssl
from collections import Counter

import aiohttp
import pytest
from aiohttp import web

from nvl.common.config import check_config
from nvl.common.identity import Identity, Role
from nvl.controller.config.http import verifying_context
from nvl.controller.config.switches import SwitchesConfig
from nvl.controller.integrations.switches.nmx import Scrape
from nvl.controller.integrations.switches.nvue import Unknown
from nvl.controller.integrations.switches.rack import SwitchRack
from nvl.pki.authority import Authority
from tests.support.free_ports import free_port

HOSTS, GPUS, CHIPS = ["sw1", "sw2", "sw3"], range(72), range(6)
RUNNING = {"nmx-controller": {"status": "ok"}, "nmx-telemetry": {"status": "ok"}}


class Rack:
    """Three trays, of which the second is the primary."""

    def __init__(self):
        self.names = {host: host for host in HOSTS}
        self.apps, self.serves = {"sw2": RUNNING}, {"sw2"}
        #: What the first 72 ports of sw3 say.
        self.link = {"state": {"up": {}}}
        #: As (end, GPU, chip), the ports whose errors rise at each scrape.
        self.erring = set()
        self.padding = 0
        self.scrapes = Counter()

    def nvue(self, host, path):
        links = [self.link if host == "sw3" else {"state": {"up": {}}}, {"state": {"up": {}}}]
        return {
            "system": {"hostname": self.names[host]},
            "system/health": {"status": "OK"},
            "cluster/apps": self.apps.get(host, {}),
            "sdn/partition": {"1": {"health": "healthy"}} if host == "sw2" else None,
            "interface": {f"acp{n + 1}": {"link": links[n // 72]} for n in range(144)},
        }[path]

    def telemetry(self):
        for gpu, chip in ((gpu, chip) for gpu in GPUS for chip in CHIPS):
            switch = f"MF0;{self.names[HOSTS[chip // 2]]}:N5400_LD/U{chip % 2 + 1}"
            ends = {
                "switch": (f"0x2c{chip:014x}", gpu + 1, switch),
                "gpu": (f"0xe1{gpu:014x}", chip + 1, "GB100 Nvidia Technologies"),
            }
            for end, other in (("switch", "gpu"), ("gpu", "switch")):
                labels = (
                    'Node_GUID="{}", Port_Number="{}", node_description="{}", '
                    'link_partner_node_guid="{}", link_partner_port_num="{}", '
                    'link_partner_description="{}"'
                ).format(*ends[end], *ends[other])
                errors = self.scrapes.total() * ((end, gpu, chip) in self.erring)
                yield f"Effective_BER{{{labels}}}  {1e-9 if errors else 1e-254} 1781993954087\n"
                yield f"Symbol_Errors{{{labels}}}  {errors} 1781993954087\n"

    async def answer(self, request):
        host, path = request.match_info["host"], request.match_info["path"]
        if path.startswith("nvue_v1/"):
            return web.json_response(self.nvue(host, path.removeprefix("nvue_v1/")))
        if host not in self.serves:
            raise web.HTTPNotFound
        self.scrapes[host] += 1
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(self.padding):
            await response.write((b'lid{Cable_PN="%s"} 3\n' % (b"x" * 1006)) * 1024)
        await response.write("".join(self.telemetry()).encode())
        return response

    async def poll(self, times=1):
        """Returns the summaries of the findings, by whose they are."""
        for _ in range(times):
            await self.switches.poll(self.session)
            self.findings = self.switches.findings(self.findings)
        return {name: [f.summary for f in found] for name, found in self.findings.items()}

    def states(self, question):
        answers = (own[question] for own in self.switches.readings().values())
        return [None if isinstance(a, Unknown) else a.is_faulty for a in answers]


@pytest.fixture
async def rack(tmp_path):
    rack, port, app = Rack(), free_port(), web.Application()
    identity = Identity(Role.CONTROLLER, "switches")
    Authority.create(tmp_path).issue(identity, tmp_path, days=1, hosts=["127.0.0.1"])
    (tmp_path / "login").write_text("monitor:secret")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")
    app.router.add_get("/{host}/{path:.+}", rack.answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=context).start()
    url = f"https://127.0.0.1:{port}/{{host}}"
    table = {"racks": {}, "credentials_file": "login", "nvue_url": url, "nmxt_url": url}
    rack.config = check_config(table, SwitchesConfig, source="site.toml", folder=tmp_path)
    rack.switches, rack.findings = SwitchRack(HOSTS, rack.config), {}
    connector = aiohttp.TCPConnector(ssl=verifying_context(tmp_path / "ca.crt"))
    async with aiohttp.ClientSession(connector=connector) as rack.session:
        yield rack
    await runner.cleanup()


async def test_one_tray_is_asked_for_an_answer_of_a_real_racks_size(rack):
    rack.padding, rack.serves = 64, HOSTS
    await rack.poll()
    assert (rack.scrapes, rack.switches.problems()) == ({"sw2": 1}, {})
    detail = "0 of its 144 links erred in the last hour"
    assert [own["telemetry"].detail for own in rack.switches.readings().values()] == [detail] * 3


async def test_a_primary_that_does_not_say_so_is_found(rack):
    rack.apps, rack.serves = {}, {"sw3"}
    await rack.poll()
    assert rack.states("telemetry") == [False] * 3


@pytest.mark.parametrize("end", ["switch", "gpu"])
@pytest.mark.parametrize("host_name", ["sw3", "SW3.example", "hall2-b07"])
async def test_errors_are_charged_to_their_own_chip(rack, end, host_name):
    rack.names["sw3"], rack.erring = host_name, {(end, gpu, 5) for gpu in range(18)}
    assert await rack.poll(3) == {"sw3": ["the switch tray sw3 has rising bit errors on chip 5"]}


async def test_a_chip_that_cannot_be_placed_is_named_and_no_tray_is_blamed(rack):
    rack.names, rack.erring = dict.fromkeys(HOSTS, "nvos"), {("switch", gpu, 4) for gpu in GPUS}
    assert list(await rack.poll(3)) == ["0x2c00000000000004 (nvos/U1)"]
    assert rack.states("telemetry") == [None, None, None, True]


@pytest.mark.parametrize(("gpus", "chips"), [(1, CHIPS), (20, CHIPS), (17, [3])])
async def test_bad_gpus_and_a_few_bad_links_are_no_chips_fault(rack, gpus, chips):
    rack.erring = {(end, g, c) for end in ("switch", "gpu") for g in range(gpus) for c in chips}
    assert await rack.poll(3) == {}


async def test_bit_errors_stand_through_a_failed_scrape_and_a_new_controller(rack):
    rack.erring = {("switch", gpu, 0) for gpu in GPUS}
    found, rack.serves = await rack.poll(3), ()
    assert list(found) == ["sw1"]
    assert await rack.poll() == found
    assert rack.switches.problems() == {
        "sw1": "cannot read the rack of the switch sw1: NMX-T on sw2: it answered HTTP 404"
    }
    rack.switches, rack.serves = SwitchRack(HOSTS, rack.config), {"sw2"}
    assert [await rack.poll(), await rack.poll()] == [found] * 2
    rack.switches, rack.erring = SwitchRack(HOSTS, rack.config), ()
    assert await rack.poll(2) == {}


@pytest.mark.parametrize(
    ("state", "code", "is_faulty"),
    [
        *((None, code, None) for code in ("15", "128", "1023")),
        ({}, "1023", None),
        ({"up": {}}, "1023", False),
        ({"up": {}}, "15", False),
        (None, "0", False),
        ({"down": {}}, "1023", True),
        (None, "2", True),
    ],
)
async def test_a_port_is_down_only_if_it_says_so(rack, state, code, is_faulty):
    rack.link = {"state": state, "diagnostics": {code: {"status": "words"}}}
    lost = {"sw3": ["the switch tray sw3 has lost the ports of chip 4"]}
    assert await rack.poll(2) == (lost if is_faulty else {})
    assert rack.states("ports") == [False, False, is_faulty]


async def test_a_dead_chip_is_not_mended_by_ports_that_say_nothing(rack):
    rack.link = {"state": {"down": {}}}
    found, rack.link = await rack.poll(2), {"diagnostics": {"1023": {}}}
    assert list(found) == ["sw3"]
    assert await rack.poll() == found


@pytest.mark.parametrize("nothing", [{}, None, {"nmx-controller": {"status": "unknown"}}])
async def test_services_that_no_tray_vouches_for_are_unknown(rack, nothing):
    rack.apps["sw2"] = {"nmx-controller": {"status": "not ok"}}
    found = await rack.poll(2)
    assert rack.states("apps") == [False, True, False]
    rack.apps["sw2"] = nothing
    assert await rack.poll() == found
    assert (rack.states("apps"), len(rack.switches.problems())) == ([None] * 3, 1)
    rack.apps = {"sw1": RUNNING}
    assert (await rack.poll(), rack.switches.problems()) == ({}, {})


def test_an_answer_reads_the_same_wherever_it_is_split():
    text = "".join(list(Rack().telemetry())[:4]).replace("\n", "\r\n").encode().strip()
    seen = []
    for place in range(0, len(text), 7):
        scrape = Scrape()
        for piece in (text[:place], text[place:]):
            scrape.feed(piece)
        scrape.finish()
        seen.append(scrape.ends)
    assert [len(end.metrics) for end in seen[0].values()] == [2, 2]
    assert all(ends == seen[0] for ends in seen)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("x", "a line of over"), ('Link_Down{{Node_GUID="1",Port_Number="{}"}} 0\n', "over 16,384")],
)
def test_what_is_kept_of_an_answer_is_bounded(line, cause):
    with pytest.raises(ValueError, match=cause):
        Scrape().feed("".join(map(line.format, range(70_000))).encode())
