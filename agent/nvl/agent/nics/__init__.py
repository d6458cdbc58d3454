"""Reading the scale-out NICs: which ports there are, and their counters."""
