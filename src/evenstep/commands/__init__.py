"""One file for each command. Only this package sees Hydra and OmegaConf."""
