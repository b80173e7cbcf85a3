"""PyTorch's own parallel training, on top of the backend."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import checkpoint, pipelining
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import marks
import ranks


class Model(nn.Module):
    def __init__(self, seed: int, is_sparse: bool = False) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(50, 16, sparse=is_sparse)
        self.layers = nn.Sequential(nn.Linear(16, 300), nn.Tanh(), nn.Linear(300, 7))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.embedding(tokens)).square().mean()


def train(model: nn.Module, steps: int = 4) -> list[Tensor]:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    random = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(steps):
        optimiser.zero_grad()
        model(torch.randint(50, (8,), generator=random)).backward()
        optimiser.step()
    return list(model.parameters())


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("variant", ["dense", "unused parameters", "sparse"])
def test_ddp_trains_to_gloos_weights(variant: str, size: int) -> None:
    def weights(group: dist.ProcessGroup | None) -> list[Tensor]:
        model = Model(seed=dist.get_rank(), is_sparse=variant == "sparse")
        has_unused = variant == "unused parameters"
        if has_unused:
            model.unused = nn.Linear(2, 2)
        return train(
            DistributedDataParallel(
                model, process_group=group, bucket_cap_mb=0.004, find_unused_parameters=has_unused
            )
        )

    def body(_rank: int, _size: int) -> None:
        # With three ranks, the two may add in different orders.
        tolerance = 0 if size == 2 and variant != "sparse" else 1e-6
        ours, theirs = weights(None), weights(dist.new_group(backend="gloo"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
        assert not torch.equal(ours[1], Model(seed=0).layers[0].weight)

    ranks.run(size, body)


def test_ddp_with_powersgd_keeps_the_ranks_weights_equal() -> None:
    def body(rank: int, size: int) -> None:
        # The buckets are alike, so a call that met another bucket's would raise no error.
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
        ddp = DistributedDataParallel(model, bucket_cap_mb=0.01)
        ddp.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
        optimiser, random = torch.optim.SGD(ddp.parameters(), 0.1), torch.manual_seed(rank)
        for _ in range(30):
            optimiser.zero_grad()
            ddp(torch.randn(4, 64, generator=random)).square().mean().backward()
            optimiser.step()
        mine = nn.utils.parameters_to_vector(model.parameters()).detach()
        dist.all_gather(weights := [mine.clone() for _ in range(size)], mine)
        assert torch.equal(*weights)

    ranks.run(2, body)


def test_ddp_raises_when_a_rank_dies() -> None:
    def body(rank: int, _size: int) -> None:
        model = DistributedDataParallel(Model(seed=0))
        loss = model(torch.arange(8))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="rank 1"):
            loss.backward()

    ranks.run(2, body, dying=[1])


@pytest.mark.parametrize("size", [2, 3])
def test_fsdp2_loads_steps_to_ddps_weights_and_saves(size: int, tmp_path: Path) -> None:
    def body(rank: int, _size: int) -> None:
        mesh, model = DeviceMesh.from_group(dist.group.WORLD, "cpu"), Model(seed=1)
        for module in [model.layers[0], model.layers[2], model]:
            fully_shard(module, mesh=mesh)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(
            model, Model(seed=0).state_dict() if rank == 0 else {}, options=options
        )
        sharded = [weight.full_tensor() for weight in train(model, steps=2)]
        gloo = dist.new_group(backend="gloo")
        expected = train(DistributedDataParallel(Model(seed=0), process_group=gloo), steps=2)
        torch.testing.assert_close(sharded, [weight.detach() for weight in expected])
        checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path).result()
        checkpoint.load(loaded := Model(seed=2).state_dict(), checkpoint_id=tmp_path)
        torch.testing.assert_close(list(loaded.values()), sharded)

    ranks.run(size, body)


@marks.each_route
def test_fsdp2_with_a_gradient_factor(whole_group: bool) -> None:
    def body(rank: int, _size: int) -> None:
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        model = fully_shard(nn.Linear(4, 2, bias=False), mesh=mesh)
        model.set_gradient_divide_factor(4.0)  # It then reduces with PREMUL_SUM.
        model(torch.full((1, 4), rank + 1.0)).sum().backward()
        assert model.weight.grad.full_tensor().eq(0.75).all()

    ranks.run(2, body, whole_group=whole_group)


@marks.each_route
@pytest.mark.parametrize("schedule", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
def test_a_pipeline_has_the_gradients_of_one_process(schedule: type, whole_group: bool) -> None:
    def body(rank: int, size: int) -> None:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        (inputs, targets), layer = torch.randn(2, 8, 4), model[rank]
        (expected,) = torch.autograd.grad(nn.MSELoss()(model(inputs), targets), layer.weight)
        stage = pipelining.PipelineStage(layer, rank, size, torch.device("cpu"))
        step = schedule(stage, 4, nn.MSELoss()).step
        step(inputs) if rank == 0 else step(target=targets)
        torch.testing.assert_close(layer.weight.grad, expected)

    ranks.run(2, body, whole_group=whole_group)


def test_functional_collectives_on_a_mesh() -> None:
    def body(rank: int, _size: int) -> None:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
        row, first = mesh["columns"], rank // 2 * 2
        mine = torch.tensor([rank, 10 * rank])
        total = functional.all_reduce(mine, "sum", row)
        dist.all_reduce(total, group=mesh.get_group("rows"))
        assert total.tolist() == [6, 60]
        scale = 10 if rank % 2 else 1
        swapped = functional.all_to_all_single(mine, None, None, row)
        assert swapped.tolist() == [scale * first, scale * (first + 1)]

    ranks.run(4, body)
