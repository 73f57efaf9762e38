"""Images, masks and tables."""
