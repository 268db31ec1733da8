"""`expert_stats`: which routed experts real traffic uses. See docs/expert-stats.md."""

HOOK = "expert_stats"
GRACE = 5.0  # seconds for the last write; the last periodic file stands if a step or the disk hangs
