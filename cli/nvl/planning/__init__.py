"""Questions that need no live cluster: `nvlctl plan` and `nvlctl replay`."""
