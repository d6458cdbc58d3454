import pytest

from nvl.core.state.words import in_words


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (0, "0 s"),
        (0.5, "0.5 s"),
        (119, "119 s"),
        (120, "2 min"),
        (150, "2 min 30 s"),
        (3599.7, "1 h"),
        (5400, "1 h 30 min"),
        (86_399, "1 day"),
        (90_000, "1 day 1 h"),
        (604_799, "7 days"),
        (3650 * 86_400, "3,650 days"),
    ],
)
def test_a_length_has_at_most_two_units(seconds, words):
    assert in_words(seconds) == words
