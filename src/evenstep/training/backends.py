"""torch's process-wide switches: determinism, threads, TF32 and cuDNN's benchmark."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.compiler.config
import torch.utils.deterministic

from evenstep.environment import environment


@contextmanager
def torch_switches(
    deterministic: bool,
    one_thread: bool,
    tf32: bool | None,
    cudnn_benchmark: bool,
    always_compiled: bool,
) -> Iterator[None]:
    """Enter it before the first CUDA matrix product, when cuBLAS reads its variable."""
    with ExitStack() as undo:

        def assign(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if deterministic:
            workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.enter_context(environment({"CUBLAS_WORKSPACE_CONFIG": workspace}))
            undo.callback(
                torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled()
            )
            torch.use_deterministic_algorithms(True)
            assign(torch.utils.deterministic, "fill_uninitialized_memory", False)  # only slow
        if one_thread:  # the number of threads decides the order of a CPU's sums
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if tf32 is not None:
            assign(torch.backends.cuda.matmul, "allow_tf32", tf32)
            assign(torch.backends.cudnn, "allow_tf32", tf32)
        if cudnn_benchmark and not deterministic:
            assign(torch.backends.cudnn, "benchmark", True)
        if always_compiled:  # or a rank that has met many shapes would go on without compiling
            assign(torch.compiler.config, "fail_on_recompile_limit_hit", True)
        yield
