import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from evenstep.serialization import load


@pytest.mark.slow
def test_threads_load_numpy_values_at_the_same_time():
    torch.save([np.full(2, n) for n in range(500)], stored := io.BytesIO())
    with ThreadPoolExecutor(4) as pool:
        loaded = pool.map(lambda _: load(io.BytesIO(stored.getvalue())), range(40))
        assert [sum(values).tolist() for values in loaded] == [[sum(range(500))] * 2] * 40
