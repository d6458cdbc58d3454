import csv
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.agent import xid
from nvl.agent.findings import Verdict
from nvl.agent.journal import MAX_WAITING, Journal
from nvl.agent.kmsg import KernelLog
from nvl.common.errors import NvlError
from tests.support.lab import XID_79

PREFIXES = ["", "4,812,9915,-;", "[  99.1234] ", "Mar  3 09:14:07 r001-n01 kernel: "]


def line(code, text="details", pci="0008:01:00"):
    return f"NVRM: Xid (PCI:{pci}): {code}, {text}"


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (XID_79, Verdict.FATAL),
        (line(13), Verdict.APP_FAULT),
        (line(63), Verdict.IGNORE),
        (line(9999), Verdict.DEGRADED),
        (line(145, "RLW_RXPIPE Nonfatal XC0 i0 Link 05 (0x00000006 0x00000000)"), Verdict.IGNORE),
        (line(149, "NETIR_LINK_EVT Fatal XC0 i0 Link 02 (0x026001c6 0x00000000)"), Verdict.FATAL),
        (line(154, "GPU recovery action changed from 0x0 (None) to 0x2 (Reboot)"), Verdict.FATAL),
        ("NVRM: GPU 0008:01:00.0: GPU has fallen off the bus.", Verdict.FATAL),
        ("nvidia-nvswitch3: SXid (PCI:0008:01:00.0): 20034, Fatal, Link 30 LTSSM", Verdict.FATAL),
    ],
)
def test_verdicts(prefix, text, verdict):
    finding = xid.parse(prefix + text + "\r\n")
    assert (finding.verdict, finding.pci) == (verdict, "0008:01:00")
    assert finding.action


def test_a_line_that_only_quotes_an_xid_is_nothing():
    assert xid.parse(f'audit: type=1400 name="/tmp/{XID_79}"') is None


@given(st.integers(0, 160), st.text(), st.integers(0, 120))
def test_no_line_breaks_the_parser(code, text, cut):
    assert xid.parse(line(code, text)).code == f"xid_{code}"
    cut_off = xid.parse(line(code, text)[:cut])
    assert cut_off is None or cut_off.pci == "0008:01:00"


def test_published_lines_get_their_verdicts(corpus):
    wrong = []
    for row in (corpus / "kernel-log/cases.jsonl").read_text().splitlines():
        case = json.loads(row)
        finding = xid.parse(case["line"])
        got = (finding.verdict.name.lower(), finding.pci) if finding else None
        if got != ((case["verdict"], case["pci"]) if case["kind"] != "none" else None):
            wrong.append((case, got))
    assert wrong == []


def test_the_catalog_agrees_with_nvidias(corpus):
    verdicts = {
        "IGNORE": Verdict.IGNORE,
        "RESTART_APP": Verdict.APP_FAULT,
        "RESET_GPU": Verdict.FATAL,
        "RESTART_BM": Verdict.FATAL,
    }
    with (corpus / "kernel-log/xid_actions.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["immediate_action"] in verdicts]
    assert len(rows) > 50
    expected = {row["code"]: verdicts[row["immediate_action"]] for row in rows}
    assert {code: xid.parse(line(code)).verdict for code in expected} == expected


def test_records_are_read_whole_among_junk(tmp_path):
    os.mkfifo(tmp_path / "kmsg")
    log = KernelLog(tmp_path / "kmsg")
    with open(tmp_path / "kmsg", "wb", buffering=0) as kernel:
        kernel.write(b"\xff\0NVRM junk\n6,1,5,-;eth0: up\n SUBSYSTEM=net\n4,2,9,-;NVRM: Xid (P")
        assert list(log.driver_records(10)) == []
        kernel.write(b"CI:0008:01:00): 79\n")
    assert list(log.driver_records(10)) == [(2, "NVRM: Xid (PCI:0008:01:00): 79")]
    log.close()


def test_a_finding_is_kept_until_acknowledged_and_fires_once(tmp_path):
    path = tmp_path / "journal.json"
    journal = Journal(path, "boot-1")
    assert journal.take(7, XID_79)
    journal.save()

    restarted = Journal(path, "boot-1")
    assert not restarted.take(7, XID_79)
    assert restarted.waiting == journal.waiting

    rebooted = Journal(path, "boot-2")
    assert rebooted.take(3, XID_79)
    rebooted.acknowledge({"boot-1": 7})
    assert [(entry.boot_id, entry.sequence) for entry in rebooted.waiting] == [("boot-2", 3)]


def test_a_flood_is_bounded_and_does_not_push_out_a_fatal_line(tmp_path):
    journal = Journal(tmp_path / "journal.json", "boot")
    for sequence in range(3000):
        journal.take(sequence, XID_79 if sequence == 1500 else line(1000 + sequence))
    assert len(journal.waiting) == MAX_WAITING
    assert "xid_79" in [entry.finding.code for entry in journal.waiting]


def test_state_from_a_newer_release_is_refused_untouched(tmp_path):
    path = tmp_path / "journal.json"
    path.write_text('{"format": 99}')
    with pytest.raises(NvlError, match="newer release"):
        Journal(path, "boot")
    assert path.read_text() == '{"format": 99}'
