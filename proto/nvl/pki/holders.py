"""The state that `nvlctl pki list` shows for the holder of a certificate."""

from nvl.proto.v1 import access_pb2 as pb


def holder_state(
    expires_at: float | None, now: float, *, is_revoked: bool
) -> "pb.HolderState.ValueType":
    if is_revoked:
        return pb.HOLDER_STATE_REVOKED
    return pb.HOLDER_STATE_EXPIRED if (expires_at or now) < now else pb.HOLDER_STATE_VALID
