"""Sessions, and the checkpoints and executables that they save."""
