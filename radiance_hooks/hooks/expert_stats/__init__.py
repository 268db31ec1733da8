"""`expert_stats`: which routed experts real traffic uses. See docs/expert-stats.md."""

HOOK = "expert_stats"
