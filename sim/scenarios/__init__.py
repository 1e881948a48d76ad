"""The built-in scenarios, and `loading.py`, which reads these and users' own."""
