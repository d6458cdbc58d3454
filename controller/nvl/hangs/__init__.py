"""Naming the nodes that hang a job, from its processes' stacks and states. It does no I/O."""
