"""One job's life: its generations, its progress and its GPUs."""
