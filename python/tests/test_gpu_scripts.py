"""The programs that scripts/gpu-check runs on a GPU, here on CPU tensors."""

import argparse

import pytest
import torch.distributed as dist

import cuda_check
import cuda_timings
import ranks


@pytest.mark.parametrize("missing", [[], ["all_gather_single", "reduce_scatter_single"]])
def test_the_check_passes_also_without_the_names_that_pytorch_2_11_lacks(
    missing: list[str], monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    for name in missing:
        monkeypatch.delattr(dist, name, raising=False)
    cuda_check.main("cpu")
    assert capsys.readouterr().out.count(": passed") == 2


def test_the_timings_have_a_column_for_each_backend(capfd: pytest.CaptureFixture[str]) -> None:
    options = argparse.Namespace(device="cpu", vs="gloo", bytes=[10])
    ranks.run(2, lambda rank, size: cuda_timings.measure(options, rank, size))
    lines = [line.split() for line in capfd.readouterr().out.splitlines()]
    rows = [line for line in lines if line and line[0] in cuda_timings.CALLS]
    assert [(row[:2], len(row)) for row in rows] == [([it, "12"], 4) for it in cuda_timings.CALLS]
