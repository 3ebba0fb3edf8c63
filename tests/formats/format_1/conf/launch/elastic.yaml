# Long runs on machines that fail: restarts the ranks from the last checkpoint.
max_restarts: 3
