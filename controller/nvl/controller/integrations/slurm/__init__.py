"""Working beside Slurm, through its own commands."""
