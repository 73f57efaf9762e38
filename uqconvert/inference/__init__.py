"""The converted model, and the passes that make sampling fast."""
