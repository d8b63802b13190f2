"""What `Options` is made of: the store, its groups, strategies and option files."""
