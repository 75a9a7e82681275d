"""Compiles the kernels side by side. By itself, Triton compiles one at its first launch, while the model waits."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from triton import AsyncCompileMode, FutureKernel, JITFunction
from triton.runtime import driver
from triton.runtime.cache import triton_key

# What Triton does once in a process: it hashes its 400 MB library, and loads its driver module, which gcc builds.
FIRST_USE: tuple[Callable[[], object], ...] = (triton_key, lambda: driver.active)


@contextmanager
def compiling_instead_of_launching(threads: int) -> Iterator[None]:
    """In this block, launching one of Windtunnel's kernels only starts its compilation. The block's end waits for all.

    A kernel that fails to compile raises its error at its first real launch.
    """
    launch = JITFunction.run

    def compile_only(kernel: JITFunction, *arguments: Any, warmup: bool, **options: Any) -> Any:
        is_ours = kernel.fn.__module__.startswith("windtunnel.")
        compiled = launch(kernel, *arguments, warmup=warmup or is_ours, **options)
        if isinstance(compiled, FutureKernel) and compiled.future.done():
            compiled.result(ignore_errors=True)  # enters it in the kernel's table, so later launches find it quickly
        return compiled

    with _Compilers(threads) as compilers, AsyncCompileMode(compilers, ignore_errors=True):
        JITFunction.run = compile_only
        try:
            yield
        finally:
            JITFunction.run = launch


class _Compilers(ThreadPoolExecutor):
    """Also builds each kernel's launcher, which up to Triton 3.6 takes gcc longer than the kernel takes Triton."""

    def submit(self, compile_kernel: Callable[[], Any], /) -> Future[Any]:  # type: ignore[override]
        def compile_both() -> Any:
            try:
                kernel = compile_kernel()
            except SystemError:  # up to Python 3.11.7, ast.parse can fail when two threads are in it
                kernel = compile_kernel()
            driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(compile_both)
