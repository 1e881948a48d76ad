"""Local swarms of real processes. Cheating lives here, and nowhere else."""
