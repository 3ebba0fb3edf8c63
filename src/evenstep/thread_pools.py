"""Keeps thread pools from multiplying: N threads that each start N more."""

from concurrent.futures import ThreadPoolExecutor

import torch
from threadpoolctl import ThreadpoolController


def pool_for_torch(workers: int, name: str = "") -> ThreadPoolExecutor:
    """Threads in which torch's operations start no threads. Other threads keep their count."""
    # OpenMP's limit is per thread. torch.set_num_threads would reach autograd's threads too.
    openmp = ThreadpoolController().select(user_api="openmp")

    def start() -> None:
        torch.get_num_threads()  # torch sets a thread's count at first use, so let that be now
        openmp.limit(limits=1)

    return ThreadPoolExecutor(workers, name, start)


def limit_blas(threads: int) -> None:
    """For the whole process. NumPy's BLAS would take every core, whatever torch is told."""
    ThreadpoolController().limit(limits=threads, user_api="blas")
