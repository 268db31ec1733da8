"""Predicates. They also run in processes that fork later, so they must not initialise the device."""


def is_out_of_tree() -> bool:
    from vllm.platforms import current_platform

    return current_platform.is_out_of_tree()


def is_first_generation() -> bool:
    """The imagined accelerator's first model cannot capture graphs."""
    from vllm.platforms import current_platform

    return current_platform.device_name == "npu1"
