"""Reading recorded faults and jobs."""
