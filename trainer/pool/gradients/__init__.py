"""How an update's gradient is shared between the owner and its friends. Start with `jobs.py`.

A friend is a certified node that asks for gradient jobs.
"""
