"""The `nvlctl` command, which reads its arguments, calls the controller and prints the answer."""
