"""Runs the Gluon kernels on a CPU. Import it before them, in a process of its own.

Gluon has no interpreter. Layouts change no value, so its calls are mapped to plain Triton here.
Each program gets a thread, because the slices of a wide recurrence wait for each other.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

os.environ["TRITON_INTERPRET"] = "1"

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import ampere
from triton.runtime import interpreter

current_program = threading.local()


class SharedMemory:
    def store(self, value):
        self.value = value

    def load(self, layout):
        return self.value


class InterpretedGluon(ModuleType):
    def __getattr__(self, name):
        if name.endswith("Layout"):
            return lambda *arguments: None
        return OVERRIDES.get(name) or getattr(tl, name)


OVERRIDES = {
    "constexpr": lambda value: value,
    "program_id": lambda axis: tl.full((), current_program.index, tl.int32),
    "arange": lambda start, end, layout: tl.arange(start, int(getattr(end, "value", end))),
    "zeros": lambda shape, dtype, layout: tl.full(shape, 0, dtype),
    "zeros_like": lambda like, dtype: tl.full(like.shape, 0, dtype),
    "convert_layout": lambda value, layout, assert_trivial: value,
    "allocate_shared_memory": lambda *arguments: SharedMemory(),
    "inline_asm_elementwise": lambda text, constraints, x, *_: 2 / (1 + tl.exp(-2 * x[0])) - 1,
}


class ThreadedKernel:
    def __init__(self, function):
        self.function = function

    def __call__(self, *arguments):
        return self.function(*arguments)

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            constants = {name: value for name, value in options.items() if name.isupper()}

            def run_program(index):
                current_program.index = index
                self.function(*map(interpreter._implicit_cvt, arguments), **constants)

            with ThreadPoolExecutor(constants["SLICES"]) as pool:
                list(pool.map(run_program, range(grid[0])))

        return launch


def jit(function=None, **options):
    return ThreadedKernel(function) if function else jit


gluon.jit, gluon.constexpr_function = jit, lambda function: lambda *arguments: None
gluon.language = InterpretedGluon("gl")
ampere.mma_v2 = lambda a, b, accumulator: tl.dot(a, b, accumulator)
tl.block_type.layout = None
interpreter._patch_lang(lambda: triton)
