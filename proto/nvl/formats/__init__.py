"""The formats that both `nvlctl` and the controller read and write."""
