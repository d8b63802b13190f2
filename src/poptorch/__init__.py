"""The PopTorch API, on the Abele engine."""
