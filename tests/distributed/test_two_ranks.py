"""A quick run through the launcher. `end_to_end/test_ranks.py` has the whole promise."""

import pytest
import torch

from support.runs import column, read_json, weights
from toys.running import EVENSTEP, TOY, Process


def test_two_ranks_with_uneven_shares_learn_what_one_does(cli):
    uneven = (*TOY, "batch_size=9", "micro_batch_size=2")
    cli("train", *uneven, "hydra.run.dir=one")
    Process(*EVENSTEP, "train", *uneven, "launch.nproc=2", "hydra.run.dir=two").finish()
    assert read_json("two/plan.json")["micro_batches"] == [[2, 2, 2], [2, 1]]
    torch.testing.assert_close(weights("two"), weights("one"))
    assert column("two", "val/loss") == pytest.approx(column("one", "val/loss"))
