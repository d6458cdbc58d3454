"""Reading cabling files, and `nvlctl fabric check`."""

import contextlib
import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from typer.testing import CliRunner

from nvl.cli.files.cabling import MAX_BYTES, read_wiring
from nvl.cli.main import app
from nvl.common.errors import BadInput
from nvl.scaleout.cabling.check import check
from nvl.scaleout.cabling.formats import parse
from nvl.scaleout.cabling.leaves import Adapter, CableIndex, Cabling
from nvl.scaleout.cabling.wiring import BadCabling
from tests.support import depth
from tests.support.cabling_captures import NICS, Site

FORMS = [Site.ibnetdiscover, Site.ibnetdiscover_ports, Site.iblinkinfo, Site.iblinkinfo_lines]
EIGHT_RACKS = [
    "topograph-8racks-ndr",
    "ibsim-ibnetdiscover-p",
    "ibsim-iblinkinfo",
    "ibsim-iblinkinfo-l",
]
INVENTORY = """\
node,nic,guid,leaf,leaf_port,rail
n1,mlx5_0,0c42:a103:0000:0010,leaf-a,1,0
n1,mlx5_1,,leaf-b,1,1
n2,mlx5_0,0xC42A10300000030,leaf-a,2,0
"""
NOTED = "node,nic,leaf,notes\nn1,mlx5_0,a,ok\nn2,mlx5_0,a,{}\nn3,mlx5_0,b,{}\n"


def nvlctl(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def findings(site, form=Site.ibnetdiscover):
    return [(flaw.kind, flaw.node) for flaw in check(parse(form(site), "")).findings]


def leaves_of(wiring, node, *adapters):
    sockets = CableIndex(Cabling.of(wiring)).find(node, adapters)
    return [socket and (socket.leaf.name, socket.port, socket.leaf.rail) for socket in sockets]


def saved(folder, data, name="cabling"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_wiring([folder / name])


@pytest.mark.parametrize("capture", EIGHT_RACKS)
def test_check_on_the_real_capture_in_each_form(corpus, capture):
    expected = json.loads((corpus / "topology/topograph-8racks-ndr.expected.json").read_text())
    path = corpus / f"topology/{capture}.txt.gz"
    report = json.loads(nvlctl("fabric", "check", path, "-o", "json"))
    assert (report["switches"], report["leaves"], report["host_ports"]) == (40, 31, 542)
    assert report["switch_links"] == expected["switch_to_switch_links"]
    first, second, missing, *others = report["findings"]
    assert {(f["kind"], f["node"]) for f in (first, second)} == {("miscabled", "b08-p1-dgx-08-c01")}
    assert missing["kind"] == "missing_leaf"
    assert missing["detail"].endswith(expected["leaf_absent_from_4x8_grid"])
    assert [flaw["kind"] for flaw in others] == ["missing_uplinks"] * 12
    adapter = Adapter("mlx5_4", expected["rail_mismatches"][0]["guid"])
    assert leaves_of(read_wiring([path]), "", adapter) == [("B09-P1-IBLEAF-04-08", "1", 3)]


def test_the_other_real_captures_load(corpus):
    report = check(read_wiring([corpus / "topology/ufm-sdk-hdr-400sw.txt.gz"]))
    assert (report.switches, report.host_ports, report.rails) == (400, 2328, 0)
    assert {flaw.kind for flaw in report.findings} == {"missing_uplinks", "slow_link"}
    excerpts = sorted(corpus.glob("topology/treydock-*"))
    assert [check(read_wiring([path])).host_ports for path in excerpts] == [3, 1, 0]


def test_real_lldp_output(corpus):
    wiring = read_wiring(sorted(corpus.glob("rdma/lldp/*.json")))
    assert (len(wiring.hosts), len(wiring.switches)) == (4, 4)
    adapters = Adapter("mlx5_0", interface="eth0"), Adapter("roces14f0"), Adapter("mlx5_1")
    sockets = [s and s[:2] for s in leaves_of(wiring, "clnet36", *adapters)]
    assert sockets == [
        ("CL-RLF233", "FourHundredGigE1/0/98"),
        ("CL-A052A", "Twenty-FiveGigE1/0/16"),
        None,
    ]


def test_lldp_reads_the_same_in_both_json_forms(tmp_path):
    chassis, port = {"type": "mac", "value": "02:00:00:00:00:01"}, {"value": "swp7"}
    plain = {"eth_p0_r2": {"chassis": {"leaf9": {"id": chassis}}, "port": {"id": port}}}
    fixed = {"name": "eth_p0_r2", "port": [{"id": [port]}]}
    fixed["chassis"] = [{"id": [chassis], "name": [{"value": "leaf9"}]}]
    outputs = [{"lldp": {"interface": plain}}, {"lldp": [{"interface": [fixed]}]}]
    for output in (*outputs, {"n1.example": outputs[1]}):
        wiring = saved(
            tmp_path, f"$ lldpctl -f json\n{json.dumps(output, indent=2)}\n$ ", "n1.json"
        )
        assert leaves_of(wiring, "n1", Adapter("roce_p0_r2")) == [("leaf9", "swp7", None)]


@pytest.mark.parametrize("form", FORMS)
def test_each_mistake_is_found_in_each_form(form):
    site = Site()
    assert findings(site, form) == []
    site.swap((1, 2, 0), (1, 2, 3))
    site.remove(site.leaves[2, 1])
    del site.cables[site.leaves[0, 0], 40]
    for node, speed in ((0, "2xNDR"), (1, "4xHDR")):
        end = site.hosts[0, node, 2], 1
        site.cables[end] = *site.cables[end][:2], speed
    assert findings(site, form) == [
        *[("miscabled", "gpu12")] * 2,
        ("missing_leaf", None),
        ("missing_uplinks", None),
        ("narrow_link", "gpu00"),
        ("slow_link", "gpu01"),
    ]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("far_port", [50, 51])
def test_a_cable_from_a_switch_to_itself_is_named_and_is_no_uplink(form, far_port):
    site = Site(racks=1)
    leaf = site.leaves[0, 0]
    site.cables[leaf, 50] = leaf, far_port, "4xNDR"
    del site.cables[leaf, 40]
    report = check(parse(form(site), ""))
    assert report.switch_links == 7
    assert [(flaw.kind, flaw.detail) for flaw in report.findings] == [
        ("missing_uplinks", "sw3 has 1 uplinks, where 2 is usual"),
        ("loop", f"sw3 is cabled to itself, from port 50 to port {far_port}"),
    ]


def test_a_loop_in_an_inventory_or_in_lldp_is_no_host_cable():
    neighbour = {"chassis": {"n1.example": {"id": {"value": "1"}}}, "port": {"id": {"value": "e1"}}}
    lldp = check(parse(json.dumps({"lldp": {"interface": {"e0": neighbour}}}), "n1"))
    rows = check(parse(INVENTORY + "Leaf-A,9,,leaf-a,10,\n7,e0,,7,1,\n", ""))
    assert [(r.host_ports, r.findings[-1].kind) for r in (lldp, rows)] == [(0, "loop"), (4, "loop")]


def test_the_field_reports(corpus):
    with pytest.raises(BadInput, match="line 3: a quote opens and never closes"):
        read_wiring([corpus / "field/stray-quote/cabling.csv"])
    report = check(read_wiring([corpus / "field/loopback-cable/fabric.txt"]))
    assert [flaw.kind for flaw in report.findings] == ["loop"]


@pytest.mark.parametrize("note", ['"reseated\ntested, cleaned, ok"', '"temp" cable', 'is 19" long'])
def test_quotes_in_a_note_cost_no_row(note):
    assert parse(NOTED.format(note, note), "") == parse(NOTED.format("ok", "ok"), "")


@pytest.mark.parametrize("one_line", [False, True])
def test_iblinkinfo_of_switches_only(one_line):
    text = Site().iblinkinfo(one_line=one_line, switches_only=True)
    assert check(parse(text, "")) == check(parse(Site().ibnetdiscover(), ""))


@settings(max_examples=depth.scaled(25))
@given(st.sets(st.tuples(st.integers(0, 2), st.integers(0, 6)), max_size=2), st.randoms())
def test_rails_are_found_whatever_each_rack_calls_its_nics(nodes, random):
    names = [
        NICS,
        ("HCA-1", "HCA-2", "HCA-3", "HCA-4"),
        ("ibp3s0", "ibP2p3s0", "ibP16p3s0", "ibP18p3s0"),
    ]
    site = Site(nodes=7, nics=names.__getitem__)
    for rack, node in sorted(nodes):
        site.swap(*((rack, node, rail) for rail in random.sample(range(4), 2)))
    assert findings(site) == [("miscabled", f"gpu{r}{n}") for r, n in sorted(nodes) for _ in "ab"]
    rails = {leaf.name: leaf.rail for leaf in Cabling.of(parse(site.ibnetdiscover(), "")).leaves}
    assert rails == {f"sw{leaf.lid}": rail for (_, rail), leaf in site.leaves.items()}


def test_a_cable_that_is_out_or_in_the_next_rack_makes_no_leaf_missing():
    site = Site(nodes=6)
    site.remove(site.hosts[0, 0, 1])
    site.swap((1, 0, 2), (2, 0, 2))
    assert findings(site) == []


def test_factory_names_cost_no_cable_and_switches_of_one_name_stay_apart():
    site = Site()
    text = site.ibnetdiscover().replace("gpu00 mlx5_4", "MT4129 ConnectX7   Mellanox Technologies")
    for leaf in site.leaves.values():
        text = text.replace(leaf.name, "Quantum-2 Mellanox Technologies")
    wiring = parse(text.replace("gpu01", "localhost").replace("gpu02", "localhost"), "")
    assert (check(wiring).findings, len({leaf.name for leaf in Cabling.of(wiring).leaves})) == (
        [],
        12,
    )
    assert leaves_of(wiring, "n", Adapter("mlx5_4", site.hosts[0, 0, 2].guid))[0][1:] == ("1", 2)


def test_stored_cabling_is_compact_and_comes_back_whole():
    cabling, adapter = Cabling.of(parse(Site(nodes=18).ibnetdiscover(), "")), TypeAdapter(Cabling)
    stored = adapter.dump_json(cabling)
    assert adapter.validate_json(stored) == cabling
    assert len(stored) / (3 * 72) < 40


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: f"Last login: Monday\n[root@ufm ~]# show\n{text}\x1b[0m[root@ufm ~]# ",
        lambda text: f"ibwarn: [77] mad_rpc: _do_madrpc failed\n{text.rstrip()}",
        lambda text: text.replace("\t", ""),
        lambda text: f"| Host | Switch |\n{text}",
    ],
)
def test_a_capture_as_people_save_it_reads_like_a_clean_one(tmp_path, save):
    for text in (form(Site(racks=1)) for form in FORMS):
        assert saved(tmp_path, save(text)) == parse(text, "")


@pytest.mark.parametrize(
    "text",
    [
        INVENTORY.replace(",", ";"),
        INVENTORY.replace(",", "\t").replace("\n", "\r\n\r\n"),
        "Cabling, hall 2\n\n" + INVENTORY.replace(",", " , ") + ",,,,,\n",
        INVENTORY.replace(
            "node,nic,guid,leaf,leaf_port,rail", "Host,HCA,GUID,Switch,Switch Port,RAIL"
        ),
        INVENTORY.replace(",0\n", ",0.0\n") + INVENTORY,
        INVENTORY.replace(",2,", ",2.0,"),
        "Cables by node, leaf, rail\n" + INVENTORY,
    ],
)
def test_an_inventory_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    wiring = saved(tmp_path, text)
    assert wiring == parse(INVENTORY, "")
    adapters = Adapter("other", "0c42a10300000010"), Adapter("mlx5_1", "0c42a10300000020")
    assert leaves_of(wiring, "N1", *adapters) == [("leaf-a", "1", 0), ("leaf-b", "1", 1)]


@pytest.mark.parametrize("form", FORMS)
def test_a_capture_that_is_cut_anywhere_is_refused(form):
    text = form(Site(racks=1, nodes=5))
    for end in (*range(1, len(text) - 1, 397), *range(len(text) - 130, len(text) - 1, 3)):
        with pytest.raises(BadCabling, match=r"line \d+: .*cut off"):
            parse(text[:end], "")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "line 1: the file is empty"),
        ("\nDear all,\n", "line 2: 'Dear all,' begins no known format"),
        (b"PK\3\4\0\0", "line 1: this is not text"),
        (
            gzip.compress(Site().ibnetdiscover().encode())[:-200],
            r"line \d+: the gzip data is cut off",
        ),
        (gzip.compress(bytes(1 << 20)) * 4096, f"larger than the limit of {MAX_BYTES:,}"),
        ('{"lldp": {\n"interface": [', "line 2: the JSON is cut off"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"racks": 3}', "not the output of `lldpctl"),
        ("node,leaf\nn1,a\n", "line 1: an inventory needs the columns"),
        ("node,nic,leaf\nn1,a,leaf0\nn2,a,lea", "line 3: the leaf 'lea' looks cut off"),
        (INVENTORY + "n3,mlx5_0,,lea", "line 5: 4 of 6 cells"),
        (INVENTORY + "n3,mlx5_0,1.2E+15,leaf-a,3,0", "line 5: '1.2E.15' is not a GUID"),
        (INVENTORY + "n3,mlx5_0,,leaf-a,3,-1", "line 5: the rail '-1' is not"),
        (INVENTORY + "n1,mlx5_1,,leaf-c,1,1", "line 5: this port is also on line 3"),
        (NOTED.format('"temp cable', "ok"), "line 3: a quote opens and never closes"),
        (NOTED.format("ok", '"temp cable'), "line 4: a quote opens and never closes"),
        (NOTED.format('"temp cable', 'is 19"'), "line 3: a quote opens .* closes on line 4"),
        (NOTED.format('"temp', '"spare" one'), "line 3: a quote opens .* closes on line 4"),
        (NOTED.format('"temp', "ok") + "n,e0,a,ok\n" * 20_000, "line 3: .*quote"),
        (INVENTORY.replace("leaf-b", 'leaf-b"'), "line 3: .* has a stray quote"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_bad_input_is_named_with_its_line(tmp_path, data, cause):
    with pytest.raises(BadInput, match=f"cabling: .*{cause}"):
        saved(tmp_path, data)


SAMPLES = [INVENTORY, '{"lldp": {"interface": {"e": {"chassis": {"s": {"id": {"value": "1"}}}}}}}']
SAMPLES += [form(Site(racks=1, nodes=2)) for form in FORMS]


@given(
    st.sampled_from(SAMPLES),
    st.floats(0, 1),
    st.integers(0, 200),
    st.text('"[]{}\n,:0x -\r\0', max_size=4),
)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(text, share, length, noise):
    start = int(share * len(text))
    with contextlib.suppress(BadCabling):
        wiring = parse(text[:start] + noise + text[start + length :], "n1")
        assert check(wiring).host_ports == sum(len(x.cables) for x in Cabling.of(wiring).leaves)


@given(st.sampled_from([NOTED, *SAMPLES]), st.lists(st.floats(0, 1), min_size=1, max_size=2))
def test_stray_quotes_never_cost_a_cable_in_silence(text, shares):
    whole = parse(text, "n1")
    for place in (int(share * len(text)) for share in shares):
        text = f'{text[:place]}"{text[place:]}'
    with contextlib.suppress(BadCabling):
        read = parse(text, "n1")
        assert (len(read.hosts), len(read.trunks)) == (len(whole.hosts), len(whole.trunks))


def test_names_from_a_capture_stay_text_in_the_terminal(tmp_path):
    site = Site()
    site.swap((0, 0, 0), (0, 0, 1))
    (tmp_path / "capture").write_text(site.ibnetdiscover().replace("gpu00", "gpu\a\x9b2J"))
    assert "miscabled  gpu\\x07\\x9b2J" in nvlctl("fabric", "check", tmp_path / "capture")
