"""Storage in an S3-compatible bucket. Only `volery.common.bucket.path` is imported for a run on disk."""
