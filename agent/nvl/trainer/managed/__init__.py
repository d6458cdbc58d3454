"""The `Trainer`, which runs the loop itself."""
