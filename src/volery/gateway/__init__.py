"""The gateway, through which outside clients send steps and get weights."""
