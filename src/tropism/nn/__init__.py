"""Neural networks: encoders, recurrent cells, torsos, heads and action distributions."""
