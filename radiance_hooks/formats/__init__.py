"""File formats: checkpoints, vocabulary lists and expert statistics. Nothing here imports vLLM."""

from radiance_hooks import moved

_IN_CHECKPOINT = (
    *("convert", "errors", "folder", "memory", "modelopt", "ple", "ple_stream", "report", "shards", "source"),
    *(
        "staging",
        "survey",
        "tensors",
        "csf",
        "csf.batch",
        "csf.blocks",
        "csf.codec",
        "csf.slabs",
        "csf.stream",
    ),
)
_NOW_AT = {name: f"checkpoint.{name}" for name in _IN_CHECKPOINT} | {
    "expert_file": "experts.stats_file",
    "expert_heatmap": "experts.heatmap",
    "expert_usage": "experts.usage",
    "vocab_corpus": "vocab.corpus",
    "vocab_counts": "vocab.counts",
    "vocab_list": "vocab.list_file",
}
moved.redirect(__name__, {name: f"{__name__}.{place}" for name, place in _NOW_AT.items()})
