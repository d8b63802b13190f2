"""Builds, checks, transforms and stores ONNX models."""
