"""From a file or a published name to a network with its weights."""
