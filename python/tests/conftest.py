"""What all tests need before they are imported."""

import torch._dynamo  # noqa: F401  DDP and the profiler import it, which would cost each rank seconds.
import torch.distributed as dist

# Older releases have only the older names.
vars(dist).setdefault("all_gather_single", dist.all_gather_into_tensor)
vars(dist).setdefault("reduce_scatter_single", dist.reduce_scatter_tensor)
