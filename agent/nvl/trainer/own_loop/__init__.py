"""`recoverable`, for a script that runs its own loop."""
