"""The one fine-tune loop and its inputs."""
