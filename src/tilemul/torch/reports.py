"""The fallbacks of each graph that `torch.compile` has given the back end, by its first
parameter."""

from torch.utils.weak import WeakTensorKeyDictionary

reports = WeakTensorKeyDictionary()
