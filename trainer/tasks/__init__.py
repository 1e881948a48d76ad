"""Where a run's tasks come from, and how they become pages of token ids."""
