"""Finds members that can no longer resume, and moves them out of their sweep's way."""

import warnings

from jaxppo._store.folder import NewerRecord, RunFolder
from jaxppo._utils import files
from jaxppo._utils.messages import TrainingWarning, printable
from jaxppo.run import read_history


def damage_of(member: RunFolder) -> str | None:
    """Says what keeps a member from resuming with any settings, or returns None."""
    saved = member.latest.iterations()
    if not member.record.exists():
        has_begun = saved or member.metrics.exists() or member.latest.folder.parent.exists()
        return f"{member.record} is gone" if has_begun else None
    try:
        record = member.read()
        if saved:
            read_history(member.metrics, saved[-1])
    except NewerRecord:
        return None
    except ValueError as error:
        return str(error).removesuffix(".")
    if not saved and record.get("checkpointed"):
        return f"The checkpoints in {member.latest.folder} are gone"
    return member.latest.damage()


def set_aside_if_damaged(member: RunFolder, is_packed: bool) -> None:
    """Renames a damaged member's folder, so that it trains again and nothing of it is lost."""
    if not damage_of(member):
        return
    with member.locked():  # It may be training alone, and have replaced what was being read.
        damage = damage_of(member)
    if damage:
        kept = files.set_aside(member.path, warn=False)
        start = "its pack" if is_packed else "the start"
        warnings.warn(
            f"The member {member.path.name} cannot resume, so it trains again from {start}. Its "
            + printable(f"files are kept in {kept}. {damage}."),
            TrainingWarning,
            stacklevel=4,
        )
