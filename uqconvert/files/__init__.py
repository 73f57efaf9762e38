"""The one file that holds a converted model."""
