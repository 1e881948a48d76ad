"""The owner's decisions about members, leases, groups and batches. No I/O.

Start with `groups.py`, which has the states of a group. Then follow one through `leasing/`,
`intake.py`, `triage.py`, `jobs.py`, `verdicts.py`, `settlement.py` and `batches.py`.
`gradients/` then shares out a batch's training. `pipeline.py` builds all the parts.
"""
