"""The store, in memory or in Redis. `volery.common.board` has its protocol."""
