"""Learning to paint. It uses only Volery's public names, so it is also a large example of extending Volery."""
