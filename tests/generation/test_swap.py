"""A swap file can be read any number of times."""

import os
from pathlib import Path

import pytest
from helpers import WINDOWS

from k3tui.generation.swap import SwapFile


def test_it_can_be_copied_twice_and_leaves_no_file(home):
    swap = SwapFile(lambda path: path.write_bytes(b"state"))
    for _ in range(2):
        swap.copy_to(Path("copy"))
        assert Path("copy").read_bytes() == b"state"
    del swap
    assert not list(home.rglob("*.state"))


@pytest.mark.skipif(WINDOWS, reason="it imitates macOS")
def test_every_reading_starts_at_the_beginning_where_descriptors_share_an_offset():
    swap = SwapFile(lambda path: path.write_bytes(b"state"))
    for _ in range(2):
        with os.fdopen(os.dup(int(swap.path.name)), "rb") as file:  # as macOS opens /dev/fd/N
            assert file.read() == b"state"
