"""`DataLoader` and `AsynchronousDataAccessor`."""
