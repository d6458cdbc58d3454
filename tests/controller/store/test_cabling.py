"""A cabling's way into the store, on real SQLite."""

import contextlib
import itertools

import pytest

from nvl.common.tls import MAX_MESSAGE_BYTES
from nvl.controller.store.cabling import CablingStore
from nvl.controller.store.interface import StoreError
from nvl.controller.store.sqlite import SqliteStore
from nvl.formats.cabling_stream import MAX_LEAF_CABLES, Assembly, pieces
from nvl.proto.v1 import fabric_pb2 as pb
from nvl.scaleout.cabling.leaves import Cable, Cabling, Leaf
from nvl.scaleout.cabling.wiring import BadCabling
from nvl.sim import site

OLD, NEW = site.cabling(1), site.cabling(200)


class Dying(SqliteStore):
    """Makes only so many commits, as if its process were then killed."""

    commits_left = float("inf")

    async def commit(self, records):
        assert len(records) <= 100
        assert sum(len(value or b"") for value in records.values()) < 1e6
        self.commits_left -= 1
        if self.commits_left < 0:
            raise StoreError("killed")
        await super().commit(records)


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Dying(tmp_path / "store")) as store:
        yield store


async def test_an_import_that_stops_at_any_commit_leaves_one_whole_cabling_and_no_litter(store):
    outcomes = []
    for commits in itertools.count():
        store.commits_left = float("inf")
        await CablingStore(store).replace(OLD, "old", "sam", 0)
        assert len(store.load()) == 2
        store.commits_left, stored = commits, CablingStore(store)
        with contextlib.suppress(StoreError):
            await stored.replace(NEW, "new", "sam", 0)
        outcomes.append(CablingStore(store).cabling)
        assert outcomes[-1] == stored.cabling
        if store.commits_left >= 0:
            break
    assert len(outcomes) > 5
    assert outcomes == [OLD] * (len(outcomes) - 2) + [NEW] * 2


async def test_the_largest_leaf_fits_a_message_and_a_commit(store):
    cables = (Cable("\x01" * 120),) * MAX_LEAF_CABLES
    cabling = Cabling(tuple(Leaf(f"leaf{n}", 0, None, cables) for n in range(10)))
    assert all(piece.ByteSize() < MAX_MESSAGE_BYTES for piece in pieces(cabling, ""))
    await CablingStore(store).replace(cabling, "", "sam", 0)
    assert CablingStore(store).cabling == cabling


async def test_a_lost_piece_is_named(store):
    manifest = await CablingStore(store).replace(NEW, "new", "sam", 0)
    await store.commit({manifest.keys[1]: None})
    with pytest.raises(StoreError, match=f"{manifest.keys[1]} is missing or damaged"):
        CablingStore(store)


def assembled(messages):
    assembly = Assembly()
    for message in messages:
        assembly.add(message)
    return assembly.finish()


def test_a_cabling_comes_through_its_pieces_unchanged():
    assert assembled(pieces(NEW, "new")) == NEW


CABLE = {"guid": "0" * 16, "number": 1}


@pytest.mark.parametrize(
    ("leaves", "cause"),
    [
        ([], "no cable between a switch and a host"),
        ([{"name": "a", "cables": [CABLE]}] * 2, "two leaves are named 'a'"),
        ([{"name": "a\x1b[2J", "cables": [CABLE]}], "cannot be a leaf's name"),
        ([{"name": "a"}], "has 0 cables"),
        ([{"name": "a", "cables": [CABLE] * 1025}], "has 1,025 cables"),
        ([{"name": "a", "rail": 2**31, "cables": [CABLE]}], "is over 999"),
        ([{"name": "a", "cables": [{"guid": "0x12"}]}], "is not a GUID"),
        ([{"name": "a", "cables": [{"node": "n" * 257}]}], "over 256 characters"),
        ([{"name": "a", "cables": [{"node": "n" * 256}] * 1000}], "take over 131,072 bytes"),
    ],
)
def test_what_no_file_should_give_is_refused(leaves, cause):
    with pytest.raises(BadCabling, match=cause):
        assembled([pb.CablingPiece(total_leaves=len(leaves), leaves=leaves)])
