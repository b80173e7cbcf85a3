"""The installed package, as new interpreters meet it."""

import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ranks
import ucc_rs
from ucc_rs import _native

HERE = Path(__file__).parent

PROGRAM = """
import atexit, sys, torch, torch.distributed as dist
assert "ucc_rs._native" not in sys.modules

@atexit.register
def last_words():
    work = dist.all_reduce(torch.tensor(dist.get_rank() + 1), async_op=True)
    total = work.get_future().wait()[0]
    if dist.get_rank() == 0:
        dist.isend(total.repeat(1 << 19), 1)  # It is delivered although the program ends here.
    else:
        dist.recv(received := total.new_empty(1 << 19), 0)
        print("total", int(received[-1]))

dist.init_process_group("ucc_rs")
dist.barrier(async_op=True).get_future().wait()
"""


def test_torchrun_needs_only_the_name(tmp_path: Path) -> None:
    (program := tmp_path / "program.py").write_text(PROGRAM)
    assert ranks.torchrun(program) == "total 3\n"


def test_a_broken_native_module_breaks_only_the_backend() -> None:
    program = """
import sys
sys.modules["ucc_rs._native"] = None
import torch.distributed as dist
try:
    dist.init_process_group("ucc_rs", store=dist.HashStore(), rank=0, world_size=1)
except ImportError as error:
    print(error.name)
"""
    assert ranks.python("-c", program) == "ucc_rs._native\n"


def test_the_public_names() -> None:
    assert sorted(ucc_rs.__all__) == ["CommunicationError", "empty_cache", "register"]
    assert all(getattr(ucc_rs, name).__module__ == "ucc_rs" for name in ucc_rs.__all__)
    assert all(path.name.startswith("_") for path in Path(ucc_rs.__file__).parent.glob("*.py"))


def test_a_failed_registration_is_only_logged(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    monkeypatch.setattr(dist.Backend, "register_backend", None)
    ucc_rs._autoload()
    assert "cannot register the ucc_rs backend" in caplog.text


def test_the_native_module_is_abi3_and_links_neither_torch_nor_python() -> None:
    assert _native.__file__.endswith(".abi3.so")
    libraries = subprocess.check_output(["ldd", _native.__file__], text=True).splitlines()
    names = [line.split()[0] for line in libraries]
    assert "libc.so.6" in names
    assert not [name for name in names if name.startswith(("libtorch", "libc10", "libpython"))]


@pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")
def test_cuda_tensors() -> None:
    assert "passed" in ranks.python(HERE / "cuda_check.py")
