"""TOPLOC, seeded sampling, and the checks that turn a group into a finding.

Start with `checks.py`.
"""
