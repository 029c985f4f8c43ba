"""Checks with each outcome. They run in the probe's subprocess."""

import os
import signal
import time

from qa_dist.training.probe.isolation import ProbeResult


def count_call_and_pass(counter_file):
    print("output without a line break", end="")
    with counter_file.open("a") as file:
        file.write("x")
    return ProbeResult(matches=True, is_faster=True, detail="fine")


def raise_error():
    raise RuntimeError("ptxas failed")


def segfault():
    os.kill(os.getpid(), signal.SIGSEGV)


def hang():
    time.sleep(600)


def exhaust_memory():
    raise RuntimeError("CUDA error: out of memory")


def receive_interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    return ProbeResult(matches=True, is_faster=True, detail="fine")
