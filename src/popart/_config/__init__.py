"""What a session is told: options, patterns, data flow, optimizers and devices."""
