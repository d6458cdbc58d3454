import json
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.common.errors import BadInput
from nvl.planning.traces.faults import DAY_SECONDS, read_faults
from nvl.planning.traces.jobs import read_jobs
from nvl.planning.traces.sheets import describe

HEADER = "job_id,submission_time,duration,num_gpu\n"
SACCT = "JobID|JobName|Submit|Elapsed|AllocTRES\n"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def save(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return path

    return save


def event(node, days, kind):
    return {"node_id": node, "event_time": days, "event_type": f"fault_{kind}"}


def in_days(trace):
    return {n: [(a / DAY_SECONDS, b / DAY_SECONDS) for a, b in o] for n, o in trace.outages.items()}


def test_the_real_fault_trace(corpus):
    trace = read_faults(corpus / "traces/infinitehbd/fault_trace.json")
    assert (trace.faults, len(trace.outages), trace.skipped) == (584, 231, [])
    assert round(trace.last_event_seconds / DAY_SECONDS) == 349


def test_the_real_job_traces(corpus):
    traces = [read_jobs(path) for path in corpus.glob("traces/itp/*.csv")]
    assert sum(len(trace.jobs) for trace in traces) == 69_351
    assert not any(trace.skipped for trace in traces)


faults = st.tuples(st.sampled_from("ab"), st.integers(0, 20), st.integers(0, 5))


@given(st.lists(faults, min_size=1, max_size=8), st.randoms())
def test_a_node_is_down_while_any_fault_lasts_in_whatever_form_and_order(saved, faults, rng):
    events = [event(n, start, "start") for n, start, _ in faults]
    events += [event(n, start + days, "end") for n, start, days in faults]
    rng.shuffle(events)
    trace = read_faults(saved(json.dumps(events)))

    rows = "".join(",".join(map(str, entry.values())) + "\n" for entry in events)
    spans = "".join(f"{n},{a * DAY_SECONDS},{(a + d) * DAY_SECONDS}\n" for n, a, d in faults)
    assert read_faults(saved(f"node_id,event_time,event_type\n{rows}")) == trace
    assert read_faults(saved(f"node,start,end\n{spans}")) == trace
    assert trace.last_event_seconds == max(a + d for _, a, d in faults) * DAY_SECONDS
    assert trace.outages.keys() == {node for node, _, _ in faults}
    for node, outages in in_days(trace).items():
        assert outages == sorted(outages)
        for day in (half / 2 for half in range(52)):
            is_down = any(n == node and a <= day <= a + d for n, a, d in faults)
            assert sum(a <= day <= b for a, b in outages) == is_down


def test_faults_without_an_end_of_their_own(saved):
    twice = [event("a", 1, "start"), event("a", 2, "start"), event("a", 3, "end")]
    trace = read_faults(saved(json.dumps([*twice, event("b", 4, "start")])))
    assert in_days(trace) == {"a": [(1, 3)], "b": [(4, inf)]}
    assert trace.last_event_seconds == 4 * DAY_SECONDS


def test_unreadable_events_are_counted_and_named(saved):
    bad = [7, event("a", "soon", "end"), event("a", -1, "end"), event("a", 1, "paused"), {}]
    trace = read_faults(saved(json.dumps([*bad, event("b", 1, "end"), event("a", 1, "start")])))
    assert in_days(trace) == {"a": [(1, inf)]}
    assert describe(trace.skipped, most=6) == (
        "skipped 6 unreadable rows: event 1: it is not an object; "
        "event 2: event_time 'soon' is not a number; event 3: event_time -1 is negative; "
        "event 4: event_type 'fault_paused' is neither fault_start nor fault_end; "
        "event 5: it has no node_id; event 6: it ends a fault that never started"
    )


def test_unreadable_jobs_are_counted_and_named(saved):
    rows = 'a,1,2,0\nb,1,nan,1\n\n"c,1,2,1\nd,1\ne,1,2,1,5\nf,1,2,1.5\ng,1e999,2,1\ngood,1,0,8\n'
    rows += "Total,7,12,14\n"
    trace = read_jobs(saved(HEADER + rows))
    assert trace.jobs == [("good", 1, 0, 8)]
    assert [place for place, _ in trace.skipped] == [f"line {n}" for n in (2, 3, 5, 6, 7, 8, 9, 11)]
    assert describe(trace.skipped).endswith("; and 3 more")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        HEADER + "é,1932025,2429.5,64\nb,1500,60,1\n",
        HEADER + '"é","1,932,025","2,429.50",64.0\r\n,,,\r\n\r\nb,"1,500",6E+01,1',
        "sep=;\nJob ID;Submission Time;Duration;Num GPU\né;1.932.025;2.429,5;64\nb;1.500;60;1\n",
        "Jobs, May\n\nnum_gpu\tnote\tjob_id\tduration\tsubmission_time\n"
        '1\t"two\nlines"\t b \t60\t1\u00a0500\n64\t\té\t2429,5\t1932025\n',
    ],
    ids=["clean", "formatted", "german", "rearranged"],
)
def test_a_spreadsheets_job_trace_reads_like_a_clean_one(saved, text, encoding):
    trace = read_jobs(saved(text, encoding))
    assert (trace.jobs, trace.skipped) == ([("b", 1500, 60, 1), ("é", 1932025, 2429.5, 64)], [])


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (read_jobs, "", "no header with the columns job_id,submission_time,duration,num_gpu"),
        (read_jobs, HEADER + "a,b,c,d\n", "no job could be read; skipped 1 unreadable row"),
        (read_jobs, HEADER.replace(",", ";") + "a;1.500;2;1\n", "line 2: the submission_time"),
        (read_jobs, "duration," + HEADER, "two columns could be the duration"),
        (read_jobs, HEADER + "a,01/02/2025 09:00,2,1\n", "line 2: .* which is its day"),
        (read_jobs, SACCT + "7|x|2025-02-01T09:00:00|00:00:00|\n", "1 that never ran"),
        (read_jobs, "JobID|State|Elapsed|AllocTRES\n", "line 1 has nothing for submission_time"),
        (read_faults, "node,start,end\na,5,4\n", "line 2: it ends before it starts"),
        (read_faults, '{"events": 1}', "list of events"),
        (read_faults, '[{"node_id": ', "line 1, column 14: not valid JSON"),
        (read_faults, "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_trace_that_cannot_be_used_is_refused(saved, read, text, cause):
    with pytest.raises(BadInput, match=f"trace: .*{cause}"):
        read(saved(text))


def test_the_columns_and_dates_of_published_traces(corpus):
    trace = read_jobs(corpus / "field/job-trace-dates/jobs.csv")
    assert trace.jobs == [("101", 0, 600, 8), ("102", 300, 120, 64), ("103", 3600, 3000, 4)]


@pytest.mark.parametrize(
    "times",
    [
        ("2025-02-12 23:30:00", "2025-02-13T13:00:00"),
        ("2025-02-13T07:30:00+08:00", "2025-02-13T13:00:00.000Z"),
        ("2025-02-12 23:30:00 UTC", "1739451600"),
        ("2025/2/12 23:30", "2025/2/13 13:00"),
        ("12.02.2025 23:30", "13.02.2025 13:00"),
        ("12/02/2025 23:30", "13/02/2025 13:00"),
        ("2/12/2025 11:30:00 PM", "2/13/2025 1:00:00 PM"),
    ],
)
def test_dates_count_from_the_first_in_both_kinds_of_trace(saved, times):
    jobs = read_jobs(saved(HEADER + "b,{1},1:00:05,1\na,{0},60,1\n".format(*times)))
    assert jobs.jobs == [("a", 0, 60, 1), ("b", 48600, 3605, 1)]
    faults = read_faults(saved("node,start,end\nn,{},{}\n".format(*times)))
    assert faults.outages == {"n": [(0, 48600)]}
    assert jobs.origin_seconds == faults.origin_seconds == 1739403000


def test_a_time_that_is_not_of_the_files_kind_is_never_mixed_in(saved):
    times = ["2025-02-01 09:00", "2025-02-01 09:01", "2025-02-02", "2025-02-01 09:00Z", "5"]
    times += ["2025-02-30 09:00", "09:00:00"]
    trace = read_jobs(saved(HEADER + "".join(f"j,{time},1,1\n" for time in times)))
    assert [job.submitted_seconds for job in trace.jobs] == [0, 60, 54000]
    assert [place for place, _ in trace.skipped] == [f"line {n}" for n in range(5, 9)]


@pytest.mark.parametrize("ending", ["", "|"], ids=["-P", "-p"])
def test_sacct_gives_each_job_once_with_its_gpus(saved, ending):
    text = SACCT + (
        '7|"big|2025-02-01T09:00:00|1-02:03:04|cpu=64,gres/gpu:gb200=8,gres/gpu=8,node=2\n'
        "7.batch|batch|2025-02-01T09:00:09|1-02:03:04|cpu=32,gres/gpu=4,node=1\n"
        "7.0|python|2025-02-01T09:00:10|1-02:03:00|cpu=64,gres/gpu=8,node=2\n"
        '8_3|5"|2025-02-01T09:01:00|00:10:00|gres/gpu:a=1,gres/gpu:b=2,gres/gpumem=80G,node=1\n'
        "8_3.extern|extern|2025-02-01T09:01:00|00:10:00|gres/gpu:a=1,node=1\n"
        "8_[4-9%2]|sweep|2025-02-01T09:01:00|00:00:00|\n"
        "9+0|cpu|2025-02-01T08:00:00|00:00:30|cpu=1,gres/gpuutil=0,mem=1G,node=1\n"
        "9+1|het|2025-02-01T09:02:00|01:30|gres/gpu=4,node=1\n"
        "9+1.0|het|2025-02-01T09:02:00|01:30|gres/gpu=4,node=1\n"
        "10|a|b|2025-02-01T09:03:00|00:00:01|gres/gpu=2K,node=512\n"
        "11|cut off|2025-02-01T09:04:00|00:00:01\n"
    )
    trace = read_jobs(saved(text.replace("\n", f"{ending}\n")))
    assert trace.jobs == [
        ("7", 0, 93784, 8),
        ("8_3", 60, 600, 3),
        ("9+1", 120, 90, 4),
        ("10", 180, 1, 2048),
    ]
    assert trace.left_out == {"never ran": 1, "had no GPUs": 1}
    assert [place for place, _ in trace.skipped] == ["line 12"]


@pytest.mark.parametrize(
    "text",
    [
        "JobIDRaw|Submit|Start|End|AllocTRES\n7|1738400400|1738400500|1738400560|cpu=9,node=2\n"
        "8|1738400400|1738400500|Unknown|node=1\n9|1738400400|None|1738400500|\n",
        "JobID|JobIDRaw|Submit|Elapsed|ElapsedRaw|NNodes\n7|7|2025-02-01T09:00:00|00:01:00|60|2\n"
        "8|8|2025-02-01T09:00:00|00:00:00|0|4\n",
        "JobID|Start|Elapsed|ReqTRES\n7|2025-02-01T09:00:00|00:01:00|cpu=2,node=2\n"
        "8|Unknown|00:00:00|cpu=1,node=1\n",
    ],
)
def test_other_columns_of_sacct_at_a_site_that_counts_no_gpus(saved, text):
    trace = read_jobs(saved(text), gpus_per_node=8)
    assert (trace.jobs, trace.skipped, trace.counts_nodes) == ([("7", 0, 60, 16)], [], True)


def test_a_bar_that_could_be_in_either_of_two_cells_shifts_nothing(saved):
    text = (
        "JobID|JobName|Submit|Elapsed|Constraints|NNodes\n7|a|1|00:01:00||2\n8|a|1|00:01:00|b|c|2"
    )
    trace = read_jobs(saved(text))
    assert ([job[0] for job in trace.jobs], trace.skipped[0].place) == (["7"], "line 3")


def test_two_stray_quotes_do_not_take_in_the_rows_between_them(saved):
    rows = 'a,1,2,"x\nb,1,2,y\nc,1,2,19"\nd,1,2,"two\nlines"\n'
    trace = read_faults(saved("node,start,end,why\n" + rows))
    assert [*trace.outages] == ["b", "c", "d"]
    assert [place for place, _ in trace.skipped] == ["line 2"]


def test_stray_quotes_far_apart_hide_no_rows_that_leave_out_their_last_cell(saved):
    rows = ['a,1,2,"x', *(f"n{number},1,2,y" for number in range(12)), 'z,1,2,19"']
    trace = read_faults(saved("\n".join(["node,start,end,note,ticket", *rows])))
    assert (len(trace.outages), [place for place, _ in trace.skipped]) == (13, ["line 2"])


def test_a_list_of_numbers_in_a_note_is_not_taken_for_a_row(saved):
    trace = read_faults(saved('node,start,end,why\na,1,2,"lost\ntrays 3, 4, 5, 6\nclosed"\n'))
    assert (trace.outages, trace.skipped) == ({"a": [(1, 2)]}, [])


def test_a_note_with_many_commas_is_not_taken_for_rows(saved):
    trace = read_faults(saved('node,start,end,why\na,1,2,"fans,\nhoses, pumps, seals, and more"\n'))
    assert (trace.outages, trace.skipped) == ({"a": [(1, 2)]}, [])


def test_an_end_that_is_far_off_is_no_date(saved):
    trace = read_faults(saved("node,start,end\na,5,9999999999\n"))
    assert trace.outages == {"a": [(5, 9999999999)]}
