"""Python decides and C executes: checkpoints, memory plans, the Engine and its States."""
