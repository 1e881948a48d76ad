"""The math grader. `finding` takes the answer from a completion, and `checker` judges it."""
