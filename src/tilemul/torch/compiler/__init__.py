"""The back end for `torch.compile`: from the graph that Dynamo captures to native programs."""

import torch

if torch.__version__ < "2.8":  # whose Dynamo misses some changes to a model
    raise ImportError(f"compiling needs PyTorch 2.8 or later, and this is {torch.__version__}")
