import json

import pytest
import torch

from evenstep import Steps
from support.files import put


def test_a_streaming_dataset_over_local_files_gives_each_record_once_a_pass_and_resumes():
    datasets = pytest.importorskip("datasets")
    parts = [range(3), range(3, 8), range(8, 58)]
    files = [
        str(put(f"{p.start}.jsonl", "\n".join(json.dumps({"n": n}) for n in p))) for p in parts
    ]

    def steps(workers):
        from evenstep.samplers import Shuffle

        dataset = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
        return Steps(dataset, 4, "116records", sampler=Shuffle(1, 0, buffer=12), workers=workers)

    def numbers(batches):
        return torch.cat([batch["n"] for batch in batches]).tolist()

    whole = numbers(steps(0))
    assert sorted(whole[:58]) == sorted(whole[58:]) == list(range(58)) and whole[:58] != whole[58:]
    assert numbers(steps(2)) == whole

    stopped, resumed = steps(2), steps(1)
    for _ in zip(range(9), stopped, strict=False):
        state = stopped.state_dict()
    resumed.load_state_dict(state)
    assert numbers(resumed) == whole[36:]
