"""The ways in which a group can be ucc_rs's, as parameters of a test."""

import pytest

from ucc_rs._release import HAS_PYTHON_BACKENDS

each_route = pytest.mark.parametrize(
    "whole_group", [True, False][: 1 + HAS_PYTHON_BACKENDS], ids=lambda it: f"whole_group={it}"
)
each_name = pytest.mark.parametrize("backend", ["ucc_rs", "gloo"])
