"""A compiled executor's parts: its executable, the host's copy of the weights, and exports."""
