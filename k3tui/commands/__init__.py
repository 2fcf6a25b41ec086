"""The subcommands of `k3tui`. Each module has a `main` that takes the parsed arguments."""
