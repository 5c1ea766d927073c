"""Function calls in other processes: local ones, or on Ray or Spark."""
