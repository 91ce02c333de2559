"""What a build asks of the kernel. Each case is a new process, since the allocator's settings last."""

import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux with glibc")

REFILL = """
from concurrent.futures import ThreadPoolExecutor
from resource import RUSAGE_SELF, getrusage
from priorsam.pipeline.basics.guest import keep_freed_memory

def faults():
    before = getrusage(RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 30_000_000 for _ in range(5)]
    return getrusage(RUSAGE_SELF).ru_minflt - before

keep_freed_memory()
with ThreadPoolExecutor(1) as worker:
    print(*(worker.submit(faults).result() for _ in range(2)))
"""
AS_A_GUEST = """
from resource import RUSAGE_SELF, getrusage
from priorsam.pipeline.basics.guest import reusing_memory

def faults():
    before = getrusage(RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 50_000_000 for _ in range(3)]
    return getrusage(RUSAGE_SELF).ru_minflt - before

with reusing_memory():
    print(faults(), faults())
print(faults(), faults())
"""
MAPPED = """
from pathlib import Path
from priorsam.pipeline.store.settings import PriorSettings
from priorsam.pipeline.priors.tile import SamSegmenter
from priorsam.pipeline.sam.weights import fetch_sam

for precision in ("bf16", "fp32"):
    SamSegmenter(device="cpu", precision=precision).prepare(PriorSettings(model="vit_b"))
    print(str(fetch_sam("vit_b").resolve()) in Path("/proc/self/maps").read_text())
"""


def printed(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()


def test_a_workers_thread_reuses_the_pages_that_it_freed():
    first, second = map(int, printed(REFILL))
    assert second < first / 10


def test_a_function_reuses_pages_only_while_it_runs():
    first, second, _, afterwards = map(int, printed(AS_A_GUEST))
    assert second < min(first, afterwards) / 10


def test_weights_stay_mapped_only_if_they_are_not_cast():
    assert printed(MAPPED) == ["False", "True"]
