"""Runs a list of trainings on the ranks of one torchrun, which spares each the start-up.

They are held to NCCL's rules.
"""

import json
import os
import sys
from pathlib import Path

from evenstep.config.job import Job
from evenstep.distributed.ranks import Joining, join, torchrun_store
from evenstep.errors import SharedError
from evenstep.runs.attempt import run_attempt
from toys import nccl_rules

if __name__ == "__main__":
    nccl_rules.refuse_strided_tensors()
    ranks = join(Joining(timeout=nccl_rules.TIMEOUT), torchrun_store())
    for name, (fields, trouble) in json.loads(Path(sys.argv[1]).read_text()).items():
        os.environ["TOY_TROUBLE"] = trouble
        ranks.local_size = 2 if "nodes" in name else ranks.world_size  # as if on several machines
        try:
            run_attempt(Job(**fields), ranks, lambda _: os._exit(1))
        except SharedError as error:
            Path(f"{name}.error").write_text(str(error))
    nccl_rules.write_collectives()
