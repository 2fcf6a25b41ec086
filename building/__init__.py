"""Builds k3tui: the engine during an install, and the wheels of a release."""
