"""The kinds of environment. Each is an `EnvFactory`, and runs only in a host's process."""
