"""Sharded replay: a shard (storage, sampling, log) and the samplers that read from all shards."""
