"""Times a training step and tensor-parallel decoding on Gloo and ucc_rs, by turns in one job.

torchrun --standalone --nproc-per-node 2 python/benchmarks/end_to_end.py
"""

import argparse
import functools

import torch
import torch.distributed as dist
from against_gloo import Call, compare, positive
from torch import Tensor, nn
from torch.nn import functional

HEAD = 64
CONTEXT = 64


def training_step(width: int, layers: int, group: dist.ProcessGroup) -> Call:
    """A transformer under DDP, with one sequence on each rank."""
    layer = nn.TransformerEncoderLayer(width, width // HEAD, 4 * width, 0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    parallel = nn.parallel.DistributedDataParallel(model, process_group=group)
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-4), torch.randn(1, CONTEXT, width)

    def step() -> None:
        optimizer.zero_grad()
        parallel(batch).square().mean().backward()
        optimizer.step()

    return step


class Shard(nn.Module):
    """One rank's heads and hidden units of a decoder layer, with a prompt's keys and values."""

    def __init__(self, width: int, group: dist.ProcessGroup) -> None:
        super().__init__()
        heads = max(1, width // HEAD // group.size())
        self.group, self.cache = group, torch.randn(2, heads, CONTEXT, HEAD)
        self.project = nn.Linear(width, 3 * heads * HEAD, bias=False)
        self.merge = nn.Linear(heads * HEAD, width, bias=False)
        self.up = nn.Linear(width, 4 * heads * HEAD, bias=False)
        self.down = nn.Linear(4 * heads * HEAD, width, bias=False)

    def forward(self, token: Tensor) -> Tensor:
        projected = self.project(functional.rms_norm(token, token.shape)).view(3, -1, 1, HEAD)
        self.cache[:, :, -1:] = projected[1:]
        attended = functional.scaled_dot_product_attention(projected[0], *self.cache)
        dist.all_reduce(change := self.merge(attended.flatten()), group=self.group)
        token = token + change
        hidden = functional.silu(self.up(functional.rms_norm(token, token.shape)))
        dist.all_reduce(change := self.down(hidden), group=self.group)
        return token + change


def decoding_step(width: int, layers: int, group: dist.ProcessGroup) -> Call:
    model = nn.Sequential(*(Shard(width, group) for _ in range(layers)))
    return torch.no_grad()(functools.partial(model.forward, torch.ones(width)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=positive, default=512, help=f"a multiple of {HEAD}")
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--turns", type=positive, default=5)
    arguments = parser.parse_args()
    if arguments.width % HEAD:
        parser.error(f"--width must be a multiple of {HEAD}")

    dist.init_process_group("ucc_rs")
    groups = [dist.new_group(backend="gloo"), dist.group.WORLD]
    if type(groups[0]) is not dist.ProcessGroup:
        parser.error("unset UCC_TORCH_REPLACE, or both sides are ucc_rs")
    show = functools.partial(print, flush=True) if dist.get_rank() == 0 else str
    show(f"PyTorch {torch.__version__}, {dist.get_world_size()} ranks, float32\n")
    show("| Step | Gloo, ms | ucc_rs, ms | Ratio |\n|---|---:|---:|---:|")
    for name, job in {
        "Decoding a token": decoding_step,
        "Training with DDP": training_step,
    }.items():
        steps = [job(arguments.width, arguments.layers, group) for group in groups]
        gloo, ours = (1e3 * it for it in compare(steps, arguments.turns, 0.2))
        show(f"| {name} | {gloo:.1f} | {ours:.1f} | {gloo / ours:.2f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
