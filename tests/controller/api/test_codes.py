"""The core's codes and the protos' are the same, so the API can show every one."""

import pytest

from nvl.core.state.job import JobPhase
from nvl.core.state.reasons import JobReason, NodeReason
from nvl.proto.v1 import operator_pb2, reasons_pb2


@pytest.mark.parametrize(
    ("codes", "proto", "prefix"),
    [
        (JobPhase, operator_pb2.JobPhase, "JOB_PHASE_"),
        (JobReason, reasons_pb2.JobReason, "JOB_REASON_"),
        (NodeReason, reasons_pb2.NodeReason, "NODE_REASON_"),
    ],
)
def test_each_code_is_in_the_protos(codes, proto, prefix):
    named = {value.name.removeprefix(prefix) for value in proto.DESCRIPTOR.values}
    assert named == {"UNSPECIFIED", *(code.name for code in codes)}
