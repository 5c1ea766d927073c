"""Where other processes come from: this machine, Ray or Spark. They know nothing of learning."""
