"""Experience that an algorithm keeps between updates."""
