"""What every framework's adapter stands on: the job, its collectives and its checks."""
