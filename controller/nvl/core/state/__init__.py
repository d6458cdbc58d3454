"""What the controller knows: stored records, their indexes, and the inputs that change them."""
