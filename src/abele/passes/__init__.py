"""What works on a finished graph: simplifying it, and cutting it into segments."""
