"""Settings, schedules and basic JAX utilities. Nothing here knows about spaces."""
