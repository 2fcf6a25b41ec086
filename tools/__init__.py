"""Scripts for developers. Run them from the root of the checkout: `python -m tools.NAME`."""
