"""Wrappers on inherited attributes, under torch.compile."""

from toy_project import hook

HIERARCHY = """
    import torch

    def family(root):
        class Base(root):
            def forward(self, x): return x + 1
            def method(self, x): return x + 1
            @classmethod
            def klass(cls, x): return x + 1
            @staticmethod
            def static(x): return x + 1
            @property
            def size(self): return 1

        class Left(Base): ...

        class Mixin(Base):
            def forward(self, x): return super().forward(x) * 3
            def method(self, x): return super().method(x) * 3
            @classmethod
            def klass(cls, x): return super().klass(x) * 3
            @property
            def size(self): return 5

        class Model(Left, Mixin): ...

        class Overrides:
            def forward(self, x): return -super().forward(x)
            def method(self, x): return -super().method(x)
            @classmethod
            def klass(cls, x): return -super().klass(x)

        class Child(Overrides, Left): ...

        class Grandchild(Overrides, Model): ...

        return Left, Model, Child, Grandchild

    modules, objects = family(torch.nn.Module), family(object)
    LeftModule, LeftObject = modules[0], objects[0]

    class Counter:
        def __call__(self, x): return x + 1

    counter, relu = Counter(), torch.ops.aten.relu.default
"""


def test_compiled_code_takes_the_same_route_as_eager_code(project):
    project.write("lib/toy/family.py", HIERARCHY)
    project.write(
        "conf/named.py",
        """
        def add_100(wrapped, instance, args, kwargs):
            assert wrapped.__name__ and (instance is None or wrapped.__self__ is instance)
            return wrapped(*args, **kwargs) + 100
        """,
    )
    names = ("forward", "method", "klass", "static", "size")
    patches = [
        (f"toy.family:{c}.{n}", "wrap", "named:add_100") for c in ("LeftModule", "LeftObject") for n in names
    ]
    project.configure(
        hook("plus", *patches, *((f"toy.family:{n}", "wrap", "add_100") for n in ("counter", "relu")))
    )
    project.run("""
        import torch
        from toy import family

        def use(thing, x):
            forward = thing if callable(thing) else thing.forward
            results = forward(x), thing.method(x), thing.klass(x), thing.static(x), x * thing.size
            return torch.stack([*results, family.counter(x), family.relu(x)])

        expected = [
            [102, 102, 102, 102, 101, 102, 101],
            [106, 106, 106, 102, 105, 102, 101],
            [-102, -102, -102, 102, 101, 102, 101],
            [-106, -106, -106, 102, 105, 102, 101],
        ]
        graphs, x = [], torch.ones(())
        compiled = torch.compile(use, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        for cls, wanted in zip(family.modules + family.objects, 2 * expected):
            thing = cls()
            for run in compiled, use, compiled:
                assert run(thing, x).tolist() == wanted, (cls.__mro__, run, run(thing, x))
        assert len(graphs) == 8

        def by_name(thing, x):
            return type(thing).method(thing, x)

        for cls, wanted in zip(family.modules + family.objects, 2 * expected):
            torch.compiler.reset()
            for run in by_name, torch.compile(by_name, fullgraph=True, backend="eager"):
                assert run(cls(), x) == wanted[1], (cls.__mro__, run)

        class Static(family.LeftObject.__base__):
            static = staticmethod(lambda x: x * 7)

        class Late(family.LeftObject, Static): ...

        assert Late.static(x) == 107
        try:
            assert torch.compile(lambda x: Late.static(x), backend="eager")(x) == 107
        except Exception as refusal:
            assert "would skip the static method" in str(refusal)
    """)
