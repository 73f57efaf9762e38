"""Checkpoints in, safetensors out."""
