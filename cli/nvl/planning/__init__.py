"""What `nvlctl plan` and `nvlctl replay` compute. None of it needs a live cluster."""
