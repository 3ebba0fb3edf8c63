# (input, number) pairs, or several numbers: squared error, MAE and RMSE.
_target_: evenstep_lab.numeric_tasks.Regression
