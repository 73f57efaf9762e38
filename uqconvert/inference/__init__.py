"""Prediction from a sampler and its state, and the passes that make sampling fast."""
