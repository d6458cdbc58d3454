"""How deep a run goes: how many examples and seeds it tries, and whether it starts clusters."""

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

#: By profile, as a percentage of what `make test` tries.
_PERCENTAGES = {"fast": 20, "quick": 100, "long": 3000}


def choose(profile):
    """Call before any test module is imported. The seed is in pyproject.toml."""
    for name, percentage in _PERCENTAGES.items():
        settings.register_profile(
            name,
            max_examples=percentage,
            derandomize=False,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
    settings.load_profile(profile)
    if not is_long():
        # Hypothesis mixes the literals of every imported module into its examples, so that any
        # edit, or another order of tests, changes them. It has no setting to turn that off.
        pytest.MonkeyPatch().setattr(providers, "_get_local_constants", Constants)


def is_fast():
    return settings.get_current_profile_name() == "fast"


def skip_if_fast():
    """Whatever starts a cluster, a service or an outside server calls this first."""
    if is_fast():
        pytest.skip("it needs a cluster or a server, so only `make test` runs it")


def is_long():
    return settings.get_current_profile_name() == "long"


def scaled(count):
    """How many to try in this run, of something that `make test` tries `count` times."""
    return max(1, count * _PERCENTAGES[settings.get_current_profile_name()] // 100)


def costly_phases():
    """Shrinking a long example takes minutes, so only the long profile does it."""
    return tuple(Phase) if is_long() else (Phase.explicit, Phase.generate)
