"""Files that ship with k3tui: the demo model."""
