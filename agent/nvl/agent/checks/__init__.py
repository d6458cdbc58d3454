"""`nvl-check`, which runs the checks that come with nvlctl."""
