"""How often the right node is named for a hang or a straggler, beside the slowest rank."""

from collections import Counter

from tests.bench import hangs, stragglers

#: The rules were worked out on seeds below these.
SEEDS = range(20_000, 24_000)


def shares(tally):
    """Precision and recall."""
    right = tally["named_right"]
    return tuple(right / (right + tally[key]) for key in ("named_wrong", "missed"))


def report():
    parts = {"Hangs": hangs.measure(SEEDS), "Stragglers": stragglers.measure(SEEDS)}
    parts["Both"] = [sum(tallies, Counter()) for tallies in zip(*parts.values(), strict=True)]
    print(f"\n{len(SEEDS):,} seeded jobs of each kind\n")
    print("| Jobs | Nodes to find | Precision | Recall | The slowest rank's | Its recall |")
    for name, tallies in parts.items():
        cells = [f"{share:.1%}" for tally in tallies for share in shares(tally)]
        count = tallies[0]["named_right"] + tallies[0]["missed"]
        print(f"| {' | '.join([name, f'{count:,}', *cells])} |")
    errors = Counter()
    for name in ("Hangs", "Stragglers"):
        for kind, count in parts[name][0].items():
            if " " in kind:
                errors[kind.partition(" in ")[0] if name == "Stragglers" else kind] += count
    print("\n" + "; ".join(f"{kind}: {count}" for kind, count in errors.most_common()))
