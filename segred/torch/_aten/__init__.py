"""Kernels that take the place of PyTorch's own, while `segred.torch.enable` is in force."""
