import os

# The networks are tiny, and threads only get in each other's way. Unlike torch.set_num_threads, this
# holds in new threads and processes too, whose products would otherwise round differently.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
# A fast path that falls back is an error, in subprocesses too.
os.environ["UQCONVERT_STRICT"] = "1"
