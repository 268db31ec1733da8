"""Patches under torch.compile, and post-load steps on torch modules."""

from toy_project import hook

MODEL = """
    import torch

    def shift(x):
        return x + 1

    def swapped(x):
        return x + 1

    @torch.compile(backend="eager")
    def precompiled(x):
        return x + 1

    class Base(torch.nn.Module):
        def forward(self, x):
            return x + 1

    class Block(Base): ...

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.saved = Block(), self.bound

        def method(self, x):
            return x + 1

        def bound(self, x):
            return x + 1

        @staticmethod
        def static(x):
            return x + 1

        @classmethod
        def klass(cls, x):
            return x + 1

        def forward(self, x):
            calls = shift, swapped, precompiled, self.block, self.method, self.saved, self.static, self.klass
            return torch.stack([call(x) for call in calls])
"""


def test_every_patch_survives_compilation_and_counting_does_not_recompile(project):
    project.write("lib/toy/model.py", MODEL)
    project.write(
        "conf/explicit.py",
        """
        import radiance_hooks

        def scale(wrapped, instance, args, kwargs):
            radiance_hooks.fired("explicit", site="here")
            return wrapped(*args, **kwargs) * radiance_hooks.options("explicit")["by"]
        """,
    )
    names = (
        "shift",
        "precompiled",
        "Block.forward",
        "Model.method",
        "Model.bound",
        "Model.static",
        "Model.klass",
    )
    project.configure(
        hook(
            "plus",
            *((f"toy.model:{name}", "wrap", "add_100") for name in names),
            ("toy.model:swapped", "replace", "negate"),
        ),
        hook("explicit", ("toy.model:shift", "wrap", "explicit:scale"), fires="explicit", options={"by": 2}),
    )
    project.run("""
        import radiance_hooks, torch
        from toy.model import Model

        graphs = []
        model, x = Model(), torch.ones(())
        compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        expected = [204, -1, 102, 102, 102, 102, 102, 102]
        assert compiled(x).tolist() == expected
        status = radiance_hooks.status()
        assert len(status["plus"].calls) == 8 and status["explicit"].calls == {"here": 1}
        assert model(x).tolist() == compiled(x).tolist() == expected
        assert len(graphs) == 1
    """)


def test_post_load_steps_run_in_order_and_a_failure_leaves_that_layer_stock(project):
    project.write(
        "conf/steps.py",
        """
        import torch

        def ruin_one(layer, context):
            if context.name == "2":
                return "it is the last"
            layer.weight.data = layer.weight.data * 2
            layer.bias, layer.extra, layer.trail = None, torch.nn.ReLU(), ["first"]
            layer.register_forward_hook(lambda *_: None)
            if context.name == "1":
                raise ValueError("no good")

        def follow(layer, context):
            layer.trail = [*getattr(layer, "trail", []), "draft" if context.is_draft else "target"]

        def decline(model, context):
            return "not this model"
        """,
    )
    linear = "torch.nn.modules.linear:Linear"
    project.configure(
        hook("second", post_load=[{"layer": linear, "step": "steps:follow"}], after=["first"]),
        hook("first", post_load=[{"layer": linear, "step": "steps:ruin_one"}]),
        hook("idle", post_load=[{"step": "steps:decline"}]),
        hook("typo", post_load=[{"layer": linear, "step": "steps:follow"}, {"step": "steps:folow"}]),
    )
    project.run("""
        import dataclasses, pytest, radiance_hooks, torch
        from radiance_hooks.engine import identity, post_load, runtime

        engine = runtime.start()
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
        weights, key = [layer.weight.clone() for layer in model], identity.graph_key(engine)
        post_load.run(engine, model, None, None, is_draft=True)
        assert [layer.trail for layer in model] == [["first", "draft"], ["draft"], ["draft"]]
        assert model[0].weight.equal(2 * weights[0]) and model[1].weight.equal(weights[1])
        assert model[1].bias is not None and not model[1]._modules and not model[1]._forward_hooks
        states = [radiance_hooks.status()[name].state for name in ("first", "second", "idle", "typo")]
        assert states == ["fired", "fired", "skipped", "failed"]
        assert identity.graph_key(engine) != key

        engine.config = dataclasses.replace(engine.config, strict=True)
        with pytest.raises(radiance_hooks.HookError, match="no good"):
            post_load.run(engine, model, None, None, is_draft=False)
    """)
    assert project.events("hook.failed", hook="first", layer="1", model="draft", reason="ValueError: no good")
    assert project.events("hook.skipped", hook="first", reason="it is the last", layers=1)


def test_a_failing_step_does_not_stop_a_hook_whose_wrapper_has_run(project):
    project.configure(hook("both", ("toy.core:f", "wrap", "add_100"), post_load=[{"step": "my_hooks:yes"}]))
    project.run("""
        import toy.core, torch
        from radiance_hooks.engine import post_load, runtime

        toy.core.f(1)
        post_load.run(runtime.engine, torch.nn.ReLU(), None, None, is_draft=False)
        assert toy.core.f(1) == 102
    """)
    assert project.events("hook.failed", hook="both", layers=1)
