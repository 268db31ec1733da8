"""Real vLLM's modules with the hooks applied, and no server."""

import pytest
from toy_project import hook

from radiance_hooks.testing import cpu_environment

pytestmark = pytest.mark.server


def test_every_hook_applies_without_touching_cuda(project):
    project.run(
        """
        import importlib, torch, radiance_hooks
        from radiance_hooks.engine import applier, config

        depth = 0
        touched = []

        def rigged(real):
            def query(*args, **kwargs):
                if depth:
                    touched.append(real.__name__)
                    raise RuntimeError("CUDA was touched")
                return real(*args, **kwargs)
            return query

        def applying(self, *args, apply=applier.Engine._apply):
            global depth
            depth += 1
            try:
                return apply(self, *args)
            finally:
                depth -= 1

        applier.Engine._apply = applying  # vLLM's own modules ask such things as they are imported
        for name in ("_lazy_init", "init", "is_available", "device_count", "current_device",
                     "get_device_capability", "get_device_name", "get_device_properties"):
            setattr(torch.cuda, name, rigged(getattr(torch.cuda, name)))

        import vllm
        from radiance_hooks.engine import runtime

        for module in {patch.module for patches in runtime.engine.waiting.values() for patch in patches}:
            importlib.import_module(module)
        assert not touched and not any(runtime.engine.waiting.values())
        unpatched = {name: status.state for name, status in radiance_hooks.status().items() if not status.targets}
        assert unpatched == {"fp8_gemm": "waiting", "bf16_gemm": "waiting"}, unpatched  # only post-load steps
        """,
        **cpu_environment(),
        RADIANCE_HOOKS_CONFIG=None,
        RADIANCE_STRICT="1",
        RADIANCE_HOOK_EXPERT_STATS__DIR=project.folder,
        RADIANCE_HOOK_DRAFT_LOOKUP="1",
    )


def test_the_compile_key_follows_what_is_really_in_force(project):
    project.write("conf/helper.py", "LIMIT = 1")
    project.write("conf/helpers/__init__.py", "LIMIT = 1")
    patch = ("toy.core:f", "wrap", "add_100")
    project.configure(
        hook("mine", patch, options={"limit": 1}), hook("bad", patch, ("toy.core:g", "wrap", "double"))
    )
    project.run(
        """
        import os, pathlib, radiance_hooks, toy.core
        from radiance_hooks.engine import config, identity
        from vllm import envs

        def key(**variables):
            before = dict(os.environ)
            off = {name.upper(): "0" for name, hook in config.load().hooks.items() if hook.affects_graph}
            os.environ.update({f"RADIANCE_HOOK_{name}": value for name, value in (off | variables).items()})
            radiance_hooks.install()
            factors = envs.compile_factors()
            radiance_hooks.uninstall()
            os.environ.clear()
            os.environ.update(before)
            return factors

        stock = envs.compile_factors()
        on = key(MINE="1")
        assert [key(), key(MINE="1"), key()] == [stock, on, stock] and on != stock
        assert key(BAD="1") == stock and key(BAD="1", MINE="1") == on
        assert key(MINE="auto") not in (on, stock)
        assert key(MINE="1", MINE__LIMIT="2") != on and key(MINE="1", FUSED_QUANT="1") != on
        os.environ.update(RADIANCE_LOG="other.jsonl", RADIANCE_LOG_LEVEL="error", RADIANCE_LOG_FORMAT="json")
        assert key(MINE="1") == on
        for helper in "conf/helper.py", "conf/helpers/__init__.py":
            before = key(MINE="1")
            pathlib.Path(helper).write_text("LIMIT = 2")
            identity._source_digest.cache_clear()  # as in a new process
            assert key(MINE="1") != before
        """,
        shim=False,
        **cpu_environment(),
    )


def test_the_cpu_platform_is_active_only_when_asked_for(project):
    source = "from vllm.platforms import current_platform; print(type(current_platform).__name__)"
    asked = cpu_environment()
    assert project.run(source, shim=False, **asked).stdout.endswith("InterpreterPlatform\n")
    assert (
        "Interpreter" not in project.run(source, shim=False, **asked | {"RADIANCE_CPU_PLATFORM": None}).stdout
    )
