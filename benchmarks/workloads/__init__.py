"""What the ranks run. The peers' interpreters import this too, and Horovod's is Python 3.9."""
