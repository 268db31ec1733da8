"""The order of post-load steps, and steps whose kernel cannot be used."""

import pytest
from toy_project import hook

from radiance_hooks.engine import config, phases
from radiance_hooks.engine.errors import ConfigError


def steps(*names, function="steps:note"):
    return [{"step": function} | ({"phase": name} if name else {}) for name in names]


def order(project, *tables, **after):
    """The turns of the given hooks, beside three that are declared in the reverse order of their phases."""
    phased = {"merger": ["merge"], "fuser": ["verify", "fuse"], "converter": ["convert"]}
    project.configure(
        *(hook(name, post_load=steps(*its), after=after.get(name, [])) for name, its in phased.items()),
        *tables,
    )
    hooks = config.load({"RADIANCE_HOOKS_CONFIG": str(project.config)}).hooks
    return " ".join(
        name for name, _ in phases.schedule(hooks) if hooks[name].defined_in == str(project.config)
    )


@pytest.mark.parametrize(
    ("mine_after", "after_mine", "expected"),
    [
        ([], None, "converter fuser mine merger fuser"),
        (["converter"], None, "converter fuser merger mine fuser"),
        (["fuser"], None, "converter fuser merger fuser mine"),
        ([], "converter", "mine converter fuser merger fuser"),
        ([], "fuser", "converter mine fuser merger fuser"),
        (["converter"], "merger", "converter fuser mine merger fuser"),
    ],
)
def test_a_step_without_a_phase_finds_its_place(project, mine_after, after_mine, expected):
    mine = hook("mine", post_load=steps(None, None), after=mine_after)
    assert order(project, mine, **({after_mine: ["mine"]} if after_mine else {})) == expected


def test_after_does_not_move_a_step_out_of_its_phase(project):
    assert order(project, converter=["merger"]) == "converter fuser merger fuser"


def test_an_unknown_phase_is_named(project):
    with pytest.raises(ConfigError, match=r"post_load\[0\].phase: unknown value 'fused'.*'fuse'"):
        order(project, hook("mine", post_load=steps("fused")))


def test_a_hook_is_judged_over_all_its_phases_and_a_kernel_error_is_a_warning(project):
    project.write(
        "conf/steps.py",
        """
        import radiance_hooks

        def note(model, context):
            model.notes = getattr(model, "notes", 0) + 1

        def crash(model, context):
            raise ValueError("no good")

        def unusable(layer, context):
            layer.bias = None
            raise radiance_hooks.KernelError("the GEMM is 5% off")
        """,
    )
    project.configure(
        hook("late", post_load=steps("convert", function="steps:crash") + steps("merge")),
        hook("typo", post_load=steps("convert") + steps("verify", function="steps:nose")),
        hook("gemm", post_load=[{"layer": "torch.nn.modules.linear:Linear", "step": "steps:unusable"}]),
    )
    project.run("""
        import dataclasses, pytest, radiance_hooks, torch
        from radiance_hooks.engine import post_load, runtime

        engine = runtime.start()
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
        post_load.run(engine, model, None, None, is_draft=False)
        assert model.notes == 1 and all(layer.bias is not None for layer in model)
        status = radiance_hooks.status()
        assert [status[name].state for name in ("late", "typo", "gemm")] == ["fired", "failed", "skipped"]
        assert status["gemm"].reason == "the GEMM is 5% off"

        usual = dataclasses.replace(engine.config, hooks={"gemm": engine.config.hooks["gemm"]})
        for change in ({"require": ("gemm",)}, {"strict": True}):
            engine.config = dataclasses.replace(usual, **change)
            with pytest.raises(radiance_hooks.HookError, match="gemm failed at '0': the GEMM is 5% off"):
                post_load.run(engine, model, None, None, is_draft=False)
    """)
    (skip,) = project.events("hook.skipped", hook="gemm")
    assert (skip["level"], skip["reason"], skip["layers"]) == ("warning", "the GEMM is 5% off", 3)
