"""When episodes that a replay does not confirm begin to count against their key. No I/O.

An honest node's environment may differ from the validator's on some groups, for as long as it runs.
So only an unbroken row of such groups counts. None of them is trained on or earns credit.
"""

from collections import Counter

from msgspec.structs import replace

from node.protocol.findings import FEWEST_MARGINAL, Check, Finding
from trainer.pool.membership.member import Member

#: The row for which a key is slashed: if it has never earned credit, and if it has.
#: With half its groups differing, an honest key has the first once in 4,000 times, and the second
#: once in four billion groups.
FIRST_ROW, LATER_ROW = 12, 32


class Mismatches:
    """Counts each key's unbroken row of such groups, for each environment."""

    def __init__(self) -> None:
        self._rows = Counter[tuple[str, str]]()

    def weighed(self, author: Member, environment: str, finding: Finding) -> Finding:
        """A certified validator's finding, downgraded unless it is among the last of such a row."""
        key = (author.invite.key, environment)
        if finding.check != Check.ENVIRONMENT:
            self._rows.pop(key, None)
            return finding
        self._rows[key] += 1
        limit = LATER_ROW if author.totals.credit else FIRST_ROW
        if self._rows[key] > limit - FEWEST_MARGINAL:
            return finding
        detail = f"the validator's environment gave something else: {finding.detail:.340}"
        return replace(finding, check=Check.USERS_CODE, detail=detail)
