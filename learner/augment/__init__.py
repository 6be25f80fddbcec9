"""Image augmentation, on the learner's device. Images are [B, planes, H, W]: bytes, or floats where white is 1."""
