import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.cli.commands.xid import findings
from tests.support.kernel_lines import HARMLESS, LOST_AT_PROBE, WITHOUT_XID, published_cases
from tests.support.lab import XID_79, run

LOG = "\n".join(
    [
        "eth0: link up",
        *["NVRM: Xid (PCI:0009:01:00): 13, pid=7, name=\x1b[2J, Graphics Exception"] * 3,
        "",
        *(line.format("0018:01:00") for line in LOST_AT_PROBE),
    ]
)


def explain(tmp_path, data, *flags, **options):
    (tmp_path / "log").write_bytes(data)
    return run("nvlctl", "xid", "explain", tmp_path / "log", *flags, **options)


def test_every_published_case_from_standard_input(corpus):
    cases = list(published_cases(corpus))
    text = "".join(f"{case['line']}\r\n" for case in cases)
    found = json.loads(run("nvlctl", "xid", "explain", "-o", "json", input=text).stdout)
    keys = ("kind", "code", "pci", "verdict")
    expected = [[case[key] for key in keys] for case in cases if case["kind"] != "none"]
    assert [[entry[key] for key in keys] for entry in found] == expected
    assert all(entry["action"] for entry in found)


@pytest.mark.parametrize(
    "data",
    [
        LOG.encode(),
        LOG.replace("\n", "\r\n").encode("utf-8-sig"),
        LOG.replace("\n", "\r").encode(),
        LOG.encode("utf-16"),
        gzip.compress(LOG.encode()),
        LOG.replace("NVRM", "r001-n01: > \x1b[31mNVRM").replace(": ", ":\xa0").encode(),
        b"\xff\x00\xfe" * 9000 + LOG.encode(),
    ],
    ids=["plain", "Windows", "CR", "UTF-16", "gzip", "pasted", "junk"],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, data):
    found = json.loads(explain(tmp_path, data, "-o", "json").stdout)
    assert [(entry["kind"], entry["code"], entry["line"]) for entry in found] == [
        *(("xid", 13, number) for number in (2, 3, 4)),
        ("fallen_off_bus", None, 8),
    ]


def test_the_table_counts_repeats_and_says_what_to_do_about_the_worst(tmp_path):
    text = explain(tmp_path, LOG.encode()).stdout
    assert text.splitlines()[1].split()[:4] == ["2", "3", "0009:01:00", "app_fault"]
    assert "fallen off the bus on 0018:01:00:\n  Reboot the node" in text


def test_nothing_to_explain_and_nothing_to_read(tmp_path):
    quoted = f'audit: type=1400 name="/tmp/{XID_79}"'.encode()
    assert json.loads(explain(tmp_path, quoted, "-o", "json").stdout) == []
    assert "holds no Xid" in explain(tmp_path, b"").stderr
    assert "cannot read" in explain(tmp_path, gzip.compress(LOG.encode())[:-9], expect=2).stderr
    assert "No such file" in run("nvlctl", "xid", "explain", tmp_path / "gone", expect=2).stderr


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("journal-json/journal.json", [(1, "xid", "fatal", "0018:01:00")]),
        ("nic-firmware-dead/kern.log", [(2, "nic_firmware", "fatal", "0000:03:00")]),
        ("nvlink-rx-detect/kern.log", [(1, "link_discovery_failed", "fatal", "")]),
        ("reset-required-no-xid/kern.log", [(1, "reset_required", "fatal", "")]),
        (
            "host-hardware-error/kern.log",
            [
                (1, "pcie_corrected", "ignore", "0008:00:00"),
                (2, "pcie_uncorrected", "degraded", "0009:00:00"),
                (3, "pcie_unrecovered", "fatal", "0009:01:00"),
                (4, "pcie_unrecovered", "degraded", "0009:00:00"),
            ],
        ),
    ],
)
def test_logs_from_the_field(corpus, name, entries):
    found = json.loads(
        run("nvlctl", "xid", "explain", corpus / "field" / name, "-o", "json").stdout
    )
    assert [(e["line"], e["kind"], e["verdict"], e["pci"]) for e in found] == entries


def test_every_line_without_an_xid_has_an_entry(tmp_path):
    pasted = "".join(f"tray3: > [ 9.5] {line}\n" for line in (*HARMLESS, *WITHOUT_XID)).encode()
    found = json.loads(explain(tmp_path, pasted, "-o", "json").stdout)
    told = [(e["kind"], e["verdict"], e["pci"], "drains" * e["drains"]) for e in found]
    assert [" ".join(filter(None, words)) for words in told] == list(WITHOUT_XID.values())


def record(message, **others):
    return {"__CURSOR": "s=1;i=2;x=a1", "_TRANSPORT": "kernel", **others, "MESSAGE": message}


RECORDS = [
    record("eth0: link up", _CMDLINE=f"grep {XID_79}"),
    record(None),
    record(XID_79, SYSLOG_RAW=XID_79, PADDING="x" * 20_000),
    record(list(b"NVRM: Xid (PCI:0009:01:00): 13, pid=7, name=\xff], Graphics Exception")),
    record("\n".join(line.format("0018:01:00") for line in LOST_AT_PROBE)),
    record(["NVRM: Xid (PCI:0009:01:00): 48, \ud800", "again"]),
    record(f'audit: type=1400 name="/tmp/{XID_79}"'),
]


@pytest.mark.parametrize(
    "write",
    [
        lambda each: json.dumps(each, separators=(",", ":")),
        lambda each: json.dumps(each, sort_keys=True).replace("/", "\\/").replace("NV", "\\u004eV"),
        lambda each: json.dumps(each, indent="\t", separators=(",", " : ")),
        lambda each: f"data: {json.dumps(each)}\n",
        lambda each: f"\x1e{json.dumps(each)}",
    ],
    ids=["json", "another order and escapes", "json-pretty", "json-sse", "json-seq"],
)
def test_the_journals_json_is_read_as_json(write):
    expected = ["xid_79", "xid_13", "fallen_off_bus", "xid_48"]
    for text in ("".join(f"{write(each)}\n" for each in RECORDS), json.dumps(RECORDS)):
        found = [finding for _, finding in findings(io.StringIO(text))]
        assert [finding.code for finding in found] == expected
        assert found[0].evidence == XID_79


@given(st.integers(0, 400), st.text(max_size=20))
def test_a_json_record_that_is_cut_short_hides_no_other(cut, junk):
    whole = json.dumps(record(XID_79))
    *_, (_, last) = findings(io.StringIO(f"{whole[:cut]}{junk}\n{whole.replace('79', '48')}"))
    assert last.code == "xid_48"


@given(st.integers(0, 20_000) | st.integers(7000, 8300))
def test_a_message_is_found_once_wherever_an_overlong_line_is_cut(offset):
    found = findings(io.StringIO(f"{'x' * offset} {XID_79} {'y' * 9000}\n{XID_79}\n"))
    assert [(number, finding.code) for number, finding in found] == [(1, "xid_79"), (2, "xid_79")]
