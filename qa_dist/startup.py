"""Shorten the start of a process. Entry points call this before their slow imports."""

import gc

_GC_THRESHOLD = 50_000  # at the default of 700, collection takes a tenth of the imports' time


def defer_garbage_collection() -> None:
    gc.set_threshold(_GC_THRESHOLD)
