"""The `nvlctl` command: parse, call, render."""
