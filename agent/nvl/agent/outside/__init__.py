"""What a node needs beside Slurm: the agent's local socket, and the programs that call it."""
