"""IMEX, through which GPUs on different nodes share memory."""
