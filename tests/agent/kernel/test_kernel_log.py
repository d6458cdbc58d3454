import csv
import gc
import itertools
import json
import os
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.agent.findings import Verdict
from nvl.agent.health.journal import MAX_WAITING, Journal
from nvl.agent.kernel import xid
from nvl.agent.kernel.kmsg import KernelLog
from nvl.common.errors import NvlError
from tests.support.kernel_lines import (
    DISCOVERY,
    HARMLESS,
    LOST_AT_PROBE,
    PREFIXES,
    WITHOUT_XID,
    published_cases,
)
from tests.support.lab import XID_79


def line(code, text="details", pci="0008:01:00"):
    return f"NVRM: Xid (PCI:{pci}): {code}, {text}"


MANGLEABLE = [
    XID_79,
    line(136, "NVLink: Link training failed for links 0x400(0x0, 0x0)"),
    line(149, "NETIR_LINK_EVT  Fatal   XC0 i0 Link 09 (0x025525c6 0x00000000 0x00000000)"),
    line(154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"),
    line(74, "NVLink: fatal error detected on link 14(0x0, 0x10000)"),
    "[ 1108.8] nvidia-nvswitch0: SXid (PCI:0000:c3:00.0): 24007, Fatal, Link 28 timeout",
]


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


@pytest.mark.parametrize("prefix", PREFIXES)
def test_lines_without_an_xid_and_their_harmless_neighbours(prefix):
    def told(text):
        found = xid.parse(prefix + text)
        words = found.code, found.verdict.name.lower(), found.pci, "drains" * found.drains
        return " ".join(filter(None, words))

    assert {text: told(text) for text in WITHOUT_XID} == WITHOUT_XID
    assert [text for text in HARMLESS if xid.parse(prefix + text)] == []


def test_the_reader_lets_every_kind_of_line_through(tmp_path):
    os.mkfifo(tmp_path / "kmsg")
    log = KernelLog(tmp_path / "kmsg")
    (tmp_path / "kmsg").write_text("".join(f"3,1,5,-;{text}\n" for text in WITHOUT_XID))
    assert [text for _, text in log.driver_records(10)] == list(WITHOUT_XID)
    log.close()


def test_a_failed_discovery_is_one_finding_by_either_line_or_both():
    for lines, count in (
        (DISCOVERY[:1], 1),
        (DISCOVERY[1:], 1),
        (DISCOVERY, 1),
        (DISCOVERY * 3, 3),
    ):
        found = list(filter(None, map(xid.Scanner().take, lines)))
        assert [finding.remedy for finding in found] == ["reboot"] * count


@pytest.mark.parametrize(
    ("code", "text", "links"),
    [
        (149, "NETIR_LINK_DOWN  Link-Fatal  XC0 i0 Link 33 (0x02508491 0x00000025)", (33,)),
        (145, "RLW_RXPIPE  Link-Fatal  XC0 i0 Link 03 (0x00000006 0x00000000)", (3,)),
        (136, "NVLink: Link training failed for links 0x400(0x0, 0x0)", (10,)),
        (136, "NVLink: Link training failed for links 0x800000003(0x0, 0x0)", (0, 1, 35)),
        (136, "NVLink: Link training failed for link 7(0x1, 0x0)", (7,)),
    ],
)
def test_a_fatal_link_error_names_its_links(code, text, links):
    finding = xid.parse(line(code, text))
    assert (finding.verdict, finding.links) == (Verdict.FATAL, links)


def test_the_newest_xids_are_known():
    found = {code: xid.parse(line(code)) for code in range(162, 177)}
    assert not [code for code, finding in found.items() if "unknown" in finding.summary]
    assert {
        verdict.name: [code for code, finding in found.items() if finding.verdict is verdict]
        for verdict in Verdict
    } == {
        "IGNORE": [162, 164, 165],
        "APP_FAULT": [174],
        "DEGRADED": [163, 166, 168, 170, 171, 176],
        "FATAL": [167, 169, 172, 173, 175],
    }


def test_which_xids_let_the_running_job_stay():
    asks = "GPU recovery action changed from 0x0 (None) to {:#x} (Name)".format
    found = [xid.parse(line(154, asks(action))) for action in range(8)]
    assert [(n, f.verdict) for n, f in enumerate(found) if f.drains] == [
        (3, Verdict.DEGRADED),
        (4, Verdict.FATAL),
        (5, Verdict.DEGRADED),
    ]
    assert [code for code in range(200) if xid.parse(line(code)).drains] == [156]


def test_a_line_that_only_quotes_an_xid_is_nothing():
    assert xid.parse(f'audit: type=1400 name="/tmp/{XID_79}"') is None


@given(st.integers(0, 160), st.text(), st.integers(0, 120))
def test_no_line_breaks_the_parser(code, text, cut):
    assert xid.parse(line(code, text)).code == f"xid_{code}"
    cut_off = xid.parse(line(code, text)[:cut])
    assert cut_off is None or cut_off.pci == "0008:01:00"


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_published_lines_get_their_verdicts(corpus, ending):
    wrong = []
    for case in published_cases(corpus):
        finding = xid.parse(case["line"] + ending)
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


@pytest.mark.parametrize("layout", ["v1", "v2"])
def test_every_row_of_nvidias_decode_table_in_both_layouts(corpus, layout):
    verdicts = {
        "RESET_GPU": Verdict.FATAL,
        "XID_154_EVAL": Verdict.APP_FAULT,
        "IGNORE": Verdict.IGNORE,
    }
    with (corpus / "kernel-log/xid_144_150_decode.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) > 90
    for row in rows:
        words = [(row[f"{layout}_value"], row["action"])]
        words += [(row[f"action2_{layout}_value"], row["action2"])] * bool(row["action2"])
        for (info, action), status in itertools.product(words, row["error_status"].split("/")):
            text = f"UNIT Nonfatal XC0 i0 Link 07 ({info} {status or '0x0000abcd'})"
            expected = Verdict.DEGRADED if "BER" in row["subcode_v1_v2"] else verdicts[action]
            finding = xid.parse(line(row["xid"], text))
            assert (finding.verdict, finding.links) == (expected, (7,)), row
            assert (
                xid.parse(line(row["xid"], text.replace("Nonfatal", "Fatal"))).verdict
                is Verdict.FATAL
            )


def test_the_sxid_table_agrees_with_nvidias_guide(corpus):
    with (corpus / "kernel-log/sxid_actions.csv").open() as file:
        rows = list(csv.DictReader(file))
    fatal = {"RESTART_HOST", "RESET_BY_PORT_SCOPE"}
    for row in (row for row in rows if row["action"] in (*fatal, "IGNORE")):
        finding = xid.parse(f"nvidia-nvswitch2: SXid (PCI:0000:07:00.0): {row['code']}, Link 12 x")
        assert finding.verdict is (Verdict.FATAL if row["action"] in fatal else Verdict.IGNORE), row
        assert "NVSwitch 2, port 12" in finding.summary


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(
    "lines",
    [
        [line.format("0008:01:00") for line in LOST_AT_PROBE],
        [XID_79, "NVRM: GPU 0008:01:00.0: GPU has fallen off the bus."],
        ["NVRM: GPU at 0008:01:00.0 has fallen off the bus."],
    ],
)
def test_a_lost_gpu_counts_once_however_it_is_told(prefix, lines):
    scanner = xid.Scanner()
    (finding,) = filter(None, (scanner.take(prefix + text) for text in lines))
    assert (finding.verdict, finding.pci, finding.remedy) == (Verdict.FATAL, "0008:01:00", "reboot")


def test_a_gpu_that_is_merely_unsupported_is_not_lost():
    scanner = xid.Scanner()
    lines = [
        LOST_AT_PROBE[0].format("0008:01:00"),
        "NVRM: is not supported",
        "NVRM: x",
        LOST_AT_PROBE[2],
    ]
    assert not any(map(scanner.take, lines))


def test_a_programs_name_cannot_make_an_error_fatal():
    text = "pid=7, name= Fatal XC0 i0, RLW_RXPIPE Nonfatal XC0 i0 Link 05 (0x00000006 0x00000008)"
    assert xid.parse(line(145, text)).verdict is Verdict.IGNORE
    assert xid.parse(line(145, text)[:45]).verdict is Verdict.DEGRADED


@given(st.data())
def test_a_mangled_line_never_breaks_the_parser_or_the_report(data):
    text = bytearray(data.draw(st.sampled_from(MANGLEABLE)).encode())
    for _ in range(data.draw(st.integers(1, 6))):
        at = data.draw(st.integers(0, len(text)))
        text[at : at + data.draw(st.integers(0, 9))] = data.draw(st.binary(max_size=9))
    if finding := xid.Scanner().take(text.decode(errors="replace")):
        assert re.fullmatch("[0-9a-f]{4,8}(:[0-9a-f]{2}){2}", finding.pci)
        assert finding.to_proto().summary.isprintable()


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


def test_a_flood_is_counted_in_flat_memory_and_a_fatal_line_gets_through(tmp_path):
    journal = Journal(tmp_path / "journal.json", "boot")
    kinds = [lambda n: line(13), lambda n: line(1000 + n), lambda n: line(43, pci=f"{n:08x}:01:00")]
    objects = []
    for sequence in range(100_000):
        journal.take(sequence, XID_79 if sequence == 77_777 else kinds[sequence % 3](sequence))
        if sequence in (10_000, 99_999):
            gc.collect()
            objects.append(sys.getallocatedblocks())
    assert objects[1] - objects[0] < 2000
    assert len(journal.waiting) == MAX_WAITING
    assert "xid_79" in [entry.finding.code for entry in journal.waiting]
    assert (journal.counts.total(), journal.counts["xid_13 0008:01:00"]) == (100_000, 33_334)


def test_a_journal_from_before_findings_had_links_opens(tmp_path):
    finding = {
        "code": "xid_79",
        "verdict": 4,
        "summary": "s",
        "pci": "",
        "evidence": "",
        "action": "",
    }
    stored = {"format": 1, "boot_id": "boot", "cursor": 7, "waiting": [["boot", 7, finding]]}
    (tmp_path / "journal.json").write_text(json.dumps(stored))
    assert Journal(tmp_path / "journal.json", "boot").waiting[0].finding.verdict is Verdict.FATAL


def test_state_from_a_newer_release_is_refused_untouched(tmp_path):
    path = tmp_path / "journal.json"
    path.write_text('{"format": 99}')
    with pytest.raises(NvlError, match="newer release"):
        Journal(path, "boot")
    assert path.read_text() == '{"format": 99}'


def test_the_twin_of_an_xid_79_is_no_news_after_a_restart_but_a_later_loss_is(tmp_path):
    twin = "NVRM: GPU 0008:01:00.0: GPU has fallen off the bus."
    journal = Journal(tmp_path / "journal.json", "boot")
    assert [journal.take(1, XID_79), journal.take(2, twin)] == [True, False]
    journal.save()
    assert not Journal(tmp_path / "journal.json", "boot").take(2, twin)

    journal.take(3, XID_79)
    journal.forget_repeats()
    assert journal.take(4, twin)
    scanner = xid.Scanner()
    assert [*map(scanner.take, [XID_79, *["NVRM: other news"] * 8, twin])][-1]


@pytest.mark.parametrize("text", ["", ", Fa", ", Non-f", ", SOE HALTED"])
def test_an_unlisted_sxid_without_a_severity_is_unknown(text):
    finding = xid.parse(f"nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 99006{text}")
    assert finding.verdict is Verdict.DEGRADED
    assert "gives no severity" in finding.summary
