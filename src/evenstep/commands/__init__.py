"""One file for each command, with its options.

Each imports the engine only when it runs, so that `--help` and completion do not wait for torch.
"""
