"""Testing idle nodes: when checks run, in which pairs, and what their results mean."""
