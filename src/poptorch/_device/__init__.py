"""What the options mean for a run: devices, batching, seeds, caching and timing."""
