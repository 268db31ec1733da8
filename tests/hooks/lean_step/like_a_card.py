"""Makes a CPU engine prepare its steps as one on a card does.

That means asynchronous scheduling, GDN metadata that groups share, and padded decode steps that read nothing but
what vLLM handed over for the capture. The replay is an eager forward pass.
"""

import torch

SIZES = (1, 4)  # requests in a graph


def before_start():
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder as Builder

    from radiance_hooks.testing.cpu.platform import InterpreterPlatform

    check, create = InterpreterPlatform.check_and_update_config, Builder.__init__

    def asynchronous(config):
        check(config)
        config.scheduler_config.async_scheduling = True

    def with_graph_buffers(builder, spec, names, config, device):
        compilation = config.compilation_config
        ceiling, compilation.max_cudagraph_capture_size = compilation.max_cudagraph_capture_size, None
        create(builder, spec, names, config, device)
        compilation.max_cudagraph_capture_size = ceiling
        builder.use_full_cuda_graph = builder.supports_update_block_table = True
        builder.mamba_aligned_state_indices = None

    InterpreterPlatform.check_and_update_config = staticmethod(asynchronous)
    Builder.__init__ = with_graph_buffers


@torch.inference_mode()
def replay_decode_steps(runner):
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import set_forward_context
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, prepare_inputs_to_capture

    manager, state, buffers = runner.cudagraph_manager, runner.model_state, runner.input_buffers
    width, dispatch = runner.decode_query_len, manager.dispatch
    parts = state, buffers, runner.block_tables, runner.attn_groups, runner.kv_cache_config
    for size in SIZES:
        descriptor = BatchExecutionDescriptor(CUDAGraphMode.FULL, size * width, size, width)
        manager.graphs[descriptor] = prepare_inputs_to_capture(size, size * width, *parts, True, width)

    def padded(requests, tokens, uniform, *args, **kwargs):
        if uniform != width:
            return dispatch(requests, tokens, uniform, *args, **kwargs)
        return next(descriptor for descriptor in manager.graphs if descriptor.num_reqs >= requests)

    def replay(descriptor):
        (metadata, slots), tokens = manager.graphs[descriptor], descriptor.num_tokens
        inputs = {"input_ids": buffers.input_ids[:tokens], "positions": buffers.positions[:tokens]}
        if runner.uses_inputs_embeds:
            inputs |= {"input_ids": None, "inputs_embeds": state.dummy_inputs_embeds(tokens)}
        with set_forward_context(metadata, runner.vllm_config, num_tokens=tokens, slot_mapping=slots):
            return runner.model(**inputs | state.prepare_dummy_inputs(descriptor.num_reqs, tokens))

    manager.dispatch, manager.run_fullgraph = padded, replay
