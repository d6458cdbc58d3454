"""Whether some slices fit some holes. A hole is a rack's free nodes; both come as size to count."""

from collections.abc import Collection, Iterator, Mapping

from nvl.core.scheduling.packing.layout import Work

#: In order: a slice's size, the hole that takes it, and how many times over.
Packing = list[tuple[int, int, int]]
_Holes = tuple[tuple[int, int], ...]


def best_fit(slices: Mapping[int, int], holes: Mapping[int, int]) -> Packing | None:
    """Largest first, each into the tightest hole. Quick, but it may miss a packing."""
    left = {hole: count for hole, count in holes.items() if count}
    packing = []
    for size in sorted(slices, reverse=True):
        count = slices[size]
        while count:
            hole = size if size in left else min([h for h in left if h > size], default=0)
            if not hole:
                return None
            each = min(count, hole // size)
            used = min(left[hole], count // each)
            packing += [(size, hole - n * size, used) for n in range(each)]
            count -= used * each
            left[hole] -= used
            if not left[hole]:
                del left[hole]
            left[hole - each * size] = left.get(hole - each * size, 0) + used
    return packing


def least_slack(slices: Mapping[int, int], holes: Mapping[int, int]) -> Work[Packing | None]:
    """Smallest hole first, each filled as full as it can be. For sizes that do not nest."""
    left = {size: slices[size] for size in sorted(slices) if slices[size]}
    slack = sum(h * n for h, n in holes.items()) - sum(size * n for size, n in left.items())
    packing = []
    for hole, count in sorted(holes.items()):
        while hole and count and left and slack >= 0:
            filling = _fullest(hole, left)
            used = min([count, *(left[size] // filling.count(size) for size in set(filling))])
            room = hole
            for size in filling:
                packing.append((size, room, used))
                room -= size
                left[size] -= used
                if not left[size]:
                    del left[size]
            count, slack = count - used, slack - room * used
            yield 4 + len(left) + hole // 4
    return None if left else packing


def _fullest(hole: int, slices: Mapping[int, int]) -> list[int]:
    """Of the fullest fillings, one of large slices. `slices` is in order of size."""
    sizes = [size for size, count in slices.items() for _ in range(min(count, hole // size))]
    sums, within = [1], (2 << hole) - 1
    for size in sizes:
        sums.append((sums[-1] | sums[-1] << size) & within)
    filling, room = [], sums.pop().bit_length() - 1
    for size in reversed(sizes):
        if sums.pop() << size >> room & 1:
            filling.append(size)
            room -= size
    return filling


def try_to_pack(slices: Mapping[int, int], holes: Mapping[int, int]) -> Work[Packing | None]:
    """Both rules of thumb. None proves nothing."""
    yield 8 + len(slices) * (2 + len(holes) // 16)
    packing = best_fit(slices, holes)
    return (yield from least_slack(slices, holes)) if packing is None else packing


def pack(slices: Mapping[int, int], holes: Mapping[int, int]) -> Work[Packing | None]:
    """None only if there is no packing."""
    if (quick := (yield from try_to_pack(slices, holes))) is not None:
        return quick
    sizes = [size for size in sorted(slices, reverse=True) for _ in range(slices[size])]
    # From each position on: the nodes still to place, and the sums they can make, as bits.
    totals, sums = [0], [1]
    within = (2 << max(holes, default=0)) - 1
    for size in reversed(sizes):
        totals.append(totals[-1] + size)
        sums.append((sums[-1] | sums[-1] << size) & within)
        yield 1 + within.bit_length() // 512
    totals.reverse()
    sums.reverse()

    start = _usable(holes, sums[0])
    if not might_fit(slices, start):
        return None
    seen: set[tuple[int, _Holes]] = set()
    path: Packing = []
    stack = [_choices(start, sizes[0], sums[1])]
    while stack:
        depth = len(stack)
        del path[depth - 1 :]
        hole, after = next(stack[-1], (0, ()))
        yield 6 + len(after)
        if not hole:
            stack.pop()
        elif (depth, after) not in seen and sum(h * n for h, n in after) >= totals[depth]:
            seen.add((depth, after))
            path.append((sizes[depth - 1], hole, 1))
            if depth == len(sizes):
                return _in_real_holes(path, holes, sums)
            stack.append(_choices(after, sizes[depth], sums[depth + 1]))
    return None


def _fillable(hole: int, sums: int) -> int:
    return (sums & (2 << hole) - 1).bit_length() - 1


def _usable(holes: Mapping[int, int], sums: int) -> _Holes:
    """Each hole cut down to what the remaining slices can fill, which makes more of them alike."""
    usable: dict[int, int] = {}
    for hole, count in holes.items():
        if count and (part := _fillable(hole, sums)):
            usable[part] = usable.get(part, 0) + count
    return tuple(sorted(usable.items()))


def might_fit(slices: Mapping[int, int], holes: Collection[tuple[int, int]]) -> bool:
    """Measured in any one size, the holes must hold as much as the slices take."""
    return all(
        sum(size // unit * count for size, count in slices.items())
        <= sum(hole // unit * count for hole, count in holes)
        for unit in (1, *slices)
    )


def _choices(holes: _Holes, size: int, sums: int) -> Iterator[tuple[int, _Holes]]:
    """Each hole that the slice could take, least wasteful first, with the holes left after it."""
    left = dict(holes)
    # Whatever else could fill a hole of just its size could trade places with it.
    fitting = [size] if size in left else [hole for hole in left if hole > size]
    for hole in sorted(fitting, key=lambda hole: hole - _fillable(hole - size, sums)):
        after = left | {hole: left[hole] - 1, hole - size: left.get(hole - size, 0) + 1}
        yield hole, _usable(after, sums)


def _in_real_holes(path: Packing, holes: Mapping[int, int], sums: list[int]) -> Packing:
    """Undo `_usable`: find the hole that each of the path's was cut down from."""
    left, packing = dict(holes), []
    for (size, cut, _), possible in zip(path, sums, strict=False):
        hole = min(h for h, count in left.items() if count and _fillable(h, possible) == cut)
        left[hole] -= 1
        left[hole - size] = left.get(hole - size, 0) + 1
        packing.append((size, hole, 1))
    return packing
