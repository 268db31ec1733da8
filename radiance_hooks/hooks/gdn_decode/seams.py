"""The wrappers. vLLM imports their targets early, so this module imports the kernels only when it is called."""

from typing import Any

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped


def core(wrapped: Wrapped, gdn: Any, args: Args, kwargs: Kwargs) -> None:
    site = getattr(gdn, "radiance_decoder", None)
    if site is None or not site.run(gdn, *args, **kwargs):
        wrapped(*args, **kwargs)


def limits(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    from radiance_hooks.hooks.gdn_decode import many_drafts

    return wrapped(many_drafts.config_for_vllms_limits(args[0]), *args[1:], **kwargs)


def verify(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> None:
    from radiance_hooks.hooks.gdn_decode import many_drafts

    is_stocks = kwargs["max_query_len"] <= many_drafts.STOCK_TOKENS
    (wrapped if is_stocks else many_drafts.verify)(*args, **kwargs)
