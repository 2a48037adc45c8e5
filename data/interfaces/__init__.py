"""The data interfaces of other trainers, built from this layer's parts. Import them from `data`."""

import logging
from collections import Counter

log = logging.getLogger("preftune")


def report_skips(caller: str, skipped: Counter[str]) -> None:
    """Log a warning with the count of skipped rows for each reason, if there are any."""
    skipped = +skipped  # drops the reasons whose count is 0
    if skipped:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in skipped.most_common())
        log.warning(f"{caller} left out {skipped.total():,}: {reasons}.")
