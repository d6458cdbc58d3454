"""Reading the stacks and states of a job's processes, without pausing them."""
