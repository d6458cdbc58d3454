"""The commands of `nvlctl`. Each module holds one command, or one group of them."""
