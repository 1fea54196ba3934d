"""From each op to its native kernel."""
