import torch

# The networks are tiny, and threads only get in each other's way.
torch.set_num_threads(1)
