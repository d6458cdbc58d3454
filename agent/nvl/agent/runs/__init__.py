"""Starting, supervising and stopping a job's processes on this node."""
