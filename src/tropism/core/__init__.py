"""Settings, schedules and basic JAX utilities. Nothing here depends on spaces."""
