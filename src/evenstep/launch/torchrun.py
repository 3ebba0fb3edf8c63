"""torchrun, with the same arguments. A planned stop ends it without a traceback."""

import sys

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import get_args_parser, run

from evenstep.config.job import EXIT_STATUS


def main() -> int:
    try:
        run(get_args_parser().parse_args())
    except SignalException as stop:  # it has passed the signal on, and waited for the ranks
        return 128 + stop.sigval
    except ChildFailedError as error:
        if all(each.exitcode == EXIT_STATUS["interrupted"] for each in error.failures.values()):
            return EXIT_STATUS["interrupted"]
        raise
    return 0


if __name__ == "__main__":
    sys.exit(main())
