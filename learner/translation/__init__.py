"""Image-to-image translation: the networks, the two algorithms, and a trained translator."""
