import itertools

from hypothesis import given
from hypothesis import strategies as st

from nvl.core.scheduling.placement import choose_racks
from nvl.core.state.capacity import Room, Rooms
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet


def index(rooms):
    listed = Rooms()
    for number, room in enumerate(rooms):
        listed.put(str(number), f"r{number}", room)
    return listed


def choose(free, count, size, spares=0):
    shortlist = index(Room(n, n) for n in free).shortlist(count, size)
    return {free[int(rack)]: n for rack, n in choose_racks(shortlist, count, size, spares).items()}


rooms = st.tuples(st.integers(0, 9), st.sampled_from([0, 0, 0, 1, 4])).map(
    lambda drawn: Room(drawn[0], max(0, drawn[0] - drawn[1]))
)


@given(st.lists(rooms, max_size=5), st.integers(1, 6), st.integers(2, 4), st.integers(0, 2))
def test_no_placement_has_fewer_degraded_members_or_when_clean_fewer_racks(
    rooms, count, size, spares
):
    def faults(shares):
        degraded = sum(max(0, n * size - r.clean) for n, r in zip(shares, rooms, strict=True))
        return degraded, 0 if degraded else sum(map(bool, shares))

    ways = itertools.product(*(range(room.free // size + 1) for room in rooms))
    ways = [shares for shares in ways if sum(shares) == count]
    chosen = choose_racks(index(rooms).shortlist(count, size), count, size, spares)
    if not ways:
        assert chosen is None
        return
    shares = tuple(chosen.get(str(number), 0) for number in range(len(rooms)))
    assert shares in ways
    assert faults(shares) == min(map(faults, ways))


def test_broken_racks_fill_first_but_never_at_the_price_of_another_rack():
    assert choose([18, 7, 5], 1, 4) == {5: 1}
    assert choose([18, 11, 10, 2], 20, 1) == {11: 11, 10: 9}
    assert choose([18, 5, 4], 2, 4) == {18: 2}


def test_room_for_spares_is_preferred_and_not_required():
    assert choose([16, 17, 18], 1, 16, spares=2) == {18: 1}
    assert choose([16, 17, 18], 1, 16) == {16: 1}
    assert choose([16, 17, 18], 3, 16, spares=2) == {16: 1, 17: 1, 18: 1}


def test_a_choice_weighs_as_many_racks_in_a_fleet_of_any_size():
    def weighed(racks):
        return len([*index(Room(n % 19, n % 19) for n in range(racks)).shortlist(4, 8)])

    assert weighed(128) == weighed(5000) < 50


def test_ranks_follow_rack_and_tray_order():
    fleet = Fleet([1, 8, 1, 1, 1, 1, 1, 1, 1, 12])
    fleet.submit(JobSpec("run", "ana", 20, ("x",), slice_size=4))
    assert fleet.cluster.job("run").ranks == [
        f"r{rack}-n{tray + 1:02}" for rack, trays in ((2, 8), (10, 12)) for tray in range(trays)
    ]
