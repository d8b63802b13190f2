"""What any layer may use, and knows nothing of graphs: settings, files, signals, private torch."""
