# With --multirun: Optuna picks each job's values. Needs the `optuna` extra.
trials: 20  # in all; a higher number extends the search
seed: 0  # for Optuna's suggestions
pruner: null  # successive_halving stops the worse trials early
space:  # in Hydra's sweep syntax; sweeps on the command line replace it
  optimizer.lr: tag(log, interval(0.01, 0.5))
  optimizer.weight_decay: tag(log, interval(1e-5, 1e-2))
  batch_size: choice(24, 48, 96)
