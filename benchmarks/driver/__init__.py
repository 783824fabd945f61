"""The process that starts the contenders, gives them turns and writes the report."""
