"""Find and name mistakes in how an image was turned into a model's input."""
