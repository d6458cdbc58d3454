"""Reading how the scale-out network is cabled, and finding mistakes in it."""
