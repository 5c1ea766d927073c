"""Users' vector environments: those of Gymnasium, and EnvPool's."""
