"""Playing traces through the real core."""
