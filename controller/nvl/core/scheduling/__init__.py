"""Who gets which nodes: the queue, placement, spares, preemption and defragmentation."""
