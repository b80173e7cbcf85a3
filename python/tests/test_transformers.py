"""Hugging Face's Trainer and tensor parallelism, which can ask only for Gloo."""

import json
from pathlib import Path

import pytest

import ranks

pytest.importorskip("transformers")


def test_an_unchanged_job_has_gloos_losses_and_text(tmp_path: Path) -> None:
    def outcome(replaced: str) -> dict[str, object]:
        job, folder = Path(__file__).with_name("transformers_job.py"), tmp_path / f"{replaced}_"
        ranks.torchrun(job, folder, UCC_TORCH_REPLACE=replaced, HF_HUB_OFFLINE="1")
        return json.loads((folder / "outcome.json").read_text())

    gloos, ours = outcome(""), outcome("gloo")
    assert (gloos.pop("group"), ours.pop("group")) == ("ProcessGroup", "UccProcessGroup")
    assert ours == gloos
    assert ours["losses"][-1] < ours["losses"][0]
    assert ours["allreduces"] >= 4 * 12
