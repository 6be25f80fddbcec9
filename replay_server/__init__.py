"""Sharded replay: a shard (storage, sampling, log) and the client that samples over all of them."""
