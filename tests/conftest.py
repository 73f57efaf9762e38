import os

import torch

# The networks are tiny, and threads only get in each other's way.
torch.set_num_threads(1)
# A fast path that falls back is an error, in subprocesses too.
os.environ["UQCONVERT_STRICT"] = "1"
