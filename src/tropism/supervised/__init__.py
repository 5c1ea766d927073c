"""Fitting a network to examples. `fit`, distillation, imitation and learned models share this."""
