"""Whether a model runner's sampler qualifies."""

from typing import Any

import radiance_hooks
from radiance_hooks import KernelError, binding
from radiance_hooks.binding import names
from radiance_hooks.hooks.fused_sampler import HOOK
from radiance_hooks.toolkit import ranks
from radiance_hooks.toolkit.auto import unless_forced, why_off_on_this_card
from radiance_hooks.toolkit.idle import give_up
from radiance_kernels import sampling, unsupported_reason


def take_over(runner: Any) -> None:
    if reason := _obstacle(runner) or _why_off_by_default(runner.sampler):
        radiance_hooks.skipped(HOOK, reason)
        return
    from radiance_hooks.hooks.fused_sampler.check import check_routes
    from radiance_hooks.hooks.fused_sampler.routes import Routes
    from radiance_hooks.hooks.fused_sampler.shards import shards_of

    rejector = runner.rejection_sampler
    if rejector is not None and (reason := _other_rejection(runner)):
        radiance_hooks.skipped(HOOK, f"steps with drafts take vLLM's sampler: {reason}", partly=True)
        rejector = None
    routes = Routes(runner.sampler, verifies=rejector is not None)
    shards = shards_of(runner)
    shards = shards if ranks.all_true(shards is not None) else None
    try:
        # Without a seed, our sampler and vLLM's draw different tokens, so all ranks must use the same one.
        with ranks.together():
            check_routes(
                routes,
                runner.sampler,
                rejector,
                runner.model_config.head_dtype,
                shards.shard.ids if shards else None,
            )
    except (KernelError, ranks.OtherRankFailed) as error:
        give_up(HOOK, error, layer="sampler")
        return
    runner.sampler.radiance_routes, runner.radiance_shards = routes, shards
    radiance_hooks.fired(HOOK, site="sampler")  # the check at start-up comes before any request


def _obstacle(runner: Any) -> str | None:
    if not hasattr(runner, "req_states"):
        return f"it does not support the model runner {type(runner).__name__}"
    if (sampler := runner.sampler) is None:
        return "this worker does not sample"
    unsupported = {
        f"the sampler {type(sampler).__name__}": type(sampler) is not names.Sampler,
        "noise in float64": getattr(sampler, "use_fp64_gumbel", False),
        "returning sampling masks": getattr(sampler, "return_sampling_mask", False),
        "replaying traces": getattr(sampler, "trace_replay_state", None) is not None,
        "VLLM_BATCH_INVARIANT": names.envs.VLLM_BATCH_INVARIANT,
        f"more than {sampling.MOST_VOCABULARY} tokens in the vocabulary": runner.vocab_size
        > sampling.MOST_VOCABULARY,
    }
    reason = next((f"it does not support {name}" for name, used in unsupported.items() if used), None)
    return reason or unsupported_reason(runner.device, fp8=False)


def _why_off_by_default(sampler: Any) -> str | None:
    if reason := why_off_on_this_card(HOOK):
        return reason
    if not names.has_exact_top_k(sampler.sampling_states.vocab_size):
        return unless_forced(
            HOOK, "vLLM's top-k keeps every token that ties for the last place here, and ours does not"
        )
    return None


def _other_rejection(runner: Any) -> str | None:
    rejector = runner.rejection_sampler
    if reason := binding.why_unfit(HOOK, "rejection"):
        return reason
    if type(rejector) is not names.RejectionSampler:
        return f"it does not support {type(rejector).__name__}"
    if rejector.use_block_verification or rejector.fly_window_size:
        return "it judges each draft by itself, which this rejection_sample_method does not"
    if getattr(runner.speculator, "draft_logits", None) is not None:
        return "the drafts are sampled, and it judges only those that were the drafter's best tokens"
    return None
