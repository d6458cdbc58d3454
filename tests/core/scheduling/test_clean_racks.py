import itertools

from hypothesis import given
from hypothesis import strategies as st

from nvl.core.scheduling.placement import choose_racks
from nvl.core.state.capacity import Room, Rooms

rooms = st.builds(
    lambda free, degraded, faults: Room(free, max(0, free - degraded), faults),
    st.integers(0, 9),
    st.sampled_from([0, 0, 1, 4]),
    st.integers(0, 2),
)


@given(st.lists(rooms, max_size=5), st.integers(1, 6), st.integers(2, 4))
def test_no_placement_exposes_its_slices_to_fewer_fabric_faults(rooms, count, size):
    def unclean(shares):
        return sum(n * room.fabric_faults for n, room in zip(shares, rooms, strict=True))

    index = Rooms()
    for number, room in enumerate(rooms):
        index.put(str(number), f"r{number}", room)
    every = itertools.product(*(range(room.free // size + 1) for room in rooms))
    ways = [shares for shares in every if sum(shares) == count]
    chosen = choose_racks(index.shortlist(count, size), count, size, 0)
    assert (chosen is not None) == bool(ways)
    if chosen:
        shares = tuple(chosen.get(str(number), 0) for number in range(len(rooms)))
        assert (shares in ways, list(chosen)) == (True, sorted(chosen))
        assert unclean(shares) == min(map(unclean, ways))
