"""A PyTorch module, or a folder of its hooked values, as the reference.

Only `hooks` and `record` import torch, and they are imported only when a module is given.
"""
