"""The run's owner: tasks, batches, GRPO, and the publishing of each policy."""
