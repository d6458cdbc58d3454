"""Lists that are longer than one message."""

import pytest

from nvl.cli.render import job_views
from nvl.cli.render.output import plain
from nvl.client import Client
from nvl.proto.v1 import operator_pb2 as pb


def test_jobs_with_long_commands_are_all_listed(start_lab):
    lab, names = start_lab(), [f"long{number}" for number in range(270)]
    with Client(lab.config) as client:
        for name in names:
            client.submit(name, nodes=32, command=["echo", "x" * 255_000])
        assert [(job.name, len(job.command[1])) for job in client.jobs()] == [
            (name, 255_000) for name in names
        ]
        unpaged = client.operator.ListJobs(pb.ListJobsRequest())
        assert [job.name for job in unpaged.jobs] == names
    assert len(lab.nvlctl("job", "list").stdout.splitlines()) == 1 + len(names)
    assert len(lab.json("top", "--once")["jobs"]) == len(names)
    assert "cluster" in lab.json("support-bundle", "bundle.tgz")["parts"]


@pytest.mark.parametrize(
    ("field", "value", "told"),
    [
        ("held", True, "nvlctl job release lm"),
        ("unrecorded", True, "no record of it"),
        ("unreached", ["n1", "n2"], "Could not reach n[1-2]"),
    ],
)
def test_a_job_that_needs_a_person_says_so(capsys, field, value, told):
    job = plain(pb.Job(name="lm", state=pb.JOB_STATE_PENDING, **{field: value}))
    job_views.in_full(job)
    assert told in capsys.readouterr().out
    job_views.listing([job])
    assert f"pending,{field}" in capsys.readouterr().out
    job_views.in_brief(job)
    assert ("n[1-2]" in capsys.readouterr().out) == (field == "unreached")
