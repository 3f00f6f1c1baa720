"""Turns the config, data, weights and machine into a frozen plan. See docs/planning.md."""
