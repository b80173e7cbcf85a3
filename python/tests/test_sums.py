"""The manual's NumPy recipe gives the bits of real runs."""

import os
import re
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist

import ranks

PAGE = Path(__file__).parents[2] / "docs" / "floating-point.md"


def inputs_of(size: int, dtype: torch.dtype) -> torch.Tensor:
    """A row for each rank. Some columns are huge, subnormal, zeros or not finite."""
    generator, limits = torch.Generator().manual_seed(size), torch.finfo(dtype)
    rows = torch.rand(size, 20_000, generator=generator, dtype=torch.float64) * 2 - 1
    for column, scale in enumerate([limits.max, limits.tiny, 0.0, torch.inf]):
        rows[:, column::10] *= scale
    return rows.to(dtype)


@pytest.mark.parametrize("size", [3, 5])
def test_the_recipe_gives_the_same_bits(size: int) -> None:
    recipe: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[0], recipe)

    def body(rank: int, store: dist.Store) -> None:
        os.environ["UCC_REPRODUCIBLE"] = "y"
        dist.init_process_group("ucc_rs", store=store, rank=rank, world_size=size)
        for dtype in [torch.float16, torch.bfloat16, torch.float32, torch.float64]:
            rows = inputs_of(size, dtype)
            # NumPy has no bfloat16 of its own, so PyTorch does the last rounding.
            arrays = list((rows.float() if dtype == torch.bfloat16 else rows).numpy())
            for op in [dist.ReduceOp.SUM, dist.ReduceOp.AVG]:
                wanted = recipe["reduce"](arrays, average=op == dist.ReduceOp.AVG)
                for count in [7, 20_000]:
                    expected = torch.from_numpy(wanted[:count]).to(dtype)
                    dist.all_reduce(result := rows[rank, :count].clone(), op)
                    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
                    assert ((result.signbit() == expected.signbit()) | result.isnan()).all()
        dist.destroy_process_group()

    ranks.run_bare(size, body)
