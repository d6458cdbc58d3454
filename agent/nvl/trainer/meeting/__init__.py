"""How a generation's workers find each other, and how they leave when it is over."""
