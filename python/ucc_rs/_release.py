"""What differs between the releases of PyTorch."""

from torch._C._distributed_c10d import Backend

HAS_PYTHON_BACKENDS = hasattr(Backend, "split")
"""From 2.14 on. Before, Python can only take the place of a whole process group."""
