"""Supervised training of networks and trees, shared by `fit`, distillation and imitation."""
