"""`DistributedOptimizer(sharded=True)`: each rank keeps the state of a part of the weights."""
