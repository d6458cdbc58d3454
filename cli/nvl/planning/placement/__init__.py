"""Where a job would go in a sketch or snapshot of a cluster."""
