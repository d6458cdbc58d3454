"""The workings of `nvlctl run`, inside a Slurm allocation."""
