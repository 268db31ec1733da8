"""Under a pass-through wrapper, nothing observable changes."""

import asyncio
import contextlib
import inspect
import pickle
import random
import sys
import types

import pytest
from toy_project import hook

from radiance_hooks.engine.schema import Patch
from radiance_hooks.engine.slots import Layer, Slots

# {next} is the following definition's answer, or nothing.
KINDS = {
    "method": ("def {n}(self, x, y=2): return [{me}, x, y, *{next}]", "super().{n}(x)"),
    "explicit": ("def {n}(self, x, y=2): return [{me}, x, *{next}]", "{base}.{n}(self, x)"),
    "unpacked": ("def {n}(self, *x): return [{me}, *{next}]", "{base}.{n}(self, *x)"),
    "klass": (
        "@classmethod\n    def {n}(cls, x, *, y=2): return [{me}, cls.__name__, *{next}]",
        "super().{n}(x)",
    ),
    "static": ("@staticmethod\n    def {n}(x, /): return [{me}, x, *{next}]", "{base}.{n}(x)"),
    "prop": (
        "@property\n    def {n}(self): return [{me}, vars(self).get('_{n}'), *{next}]\n"
        "    @{n}.setter\n    def {n}(self, value): self._{n} = {me}, value",
        "super().{n}",
    ),
    "cached": (
        "@functools.cached_property\n    def {n}(self): return [{me}, next(count), *{next}]",
        "super().{n}",
    ),
    "memoised": (
        "@functools.cache\n    def {n}(self, x): return [{me}, next(count), *{next}]",
        "super().{n}(x)",
    ),
    "coroutine": ("async def {n}(self, x): return [{me}, *{next}]", "(await super().{n}(x))"),
    "awaited": ("async def {n}(self, x): return [{me}, *{next}]", "(await {base}.{n}(self, x))"),
    "generator": (
        "def {n}(self, x):\n        yield (yield {me})\n        yield from {next}",
        "super().{n}(x)",
    ),
    "stream": (
        "async def {n}(self, x):\n        yield (yield {me})\n        yield {next}",
        "[item async for item in super().{n}(x)]",
    ),
}


def hierarchy(rng):
    """The source of each of some classes, with random bases and overrides."""
    sources, shapes = [], {}
    while len(sources) < 7:
        name, bases = (
            f"C{len(sources)}",
            rng.sample(list(shapes), min(len(shapes), rng.choice([1, 1, 2, 2, 3]))),
        )
        defined = [kind for kind in KINDS if not bases or rng.random() < 0.35]
        with contextlib.suppress(TypeError):  # these bases have no method order
            shapes[name] = type(name, tuple(shapes[base] for base in bases), {})
            source = f"class {name}({', '.join(bases)}):\n    pass\n"
            for kind in defined:
                body, onward = KINDS[kind]
                onward = (
                    onward.format(n=kind, base=rng.choice(bases)) if bases and rng.random() < 0.7 else "()"
                )
                source += f"    {body.format(n=kind, me=repr(name), next=onward)}\n"
            sources.append(source)
    return sources


def use(thing, kind):
    if kind in ("prop", "cached"):
        before = getattr(thing, kind), getattr(thing, kind)
        setattr(thing, kind, 5)
        return before, getattr(thing, kind)
    result = getattr(thing, kind)(1)
    if kind == "generator":
        return next(result), result.send("sent"), list(result)
    if kind == "stream":

        async def drain():
            return await anext(result), await result.asend("sent"), [item async for item in result]

        return asyncio.run(drain())
    return asyncio.run(result) if kind in ("coroutine", "awaited") else (result, getattr(thing, kind)(1))


def observe(module):
    seen = {}
    for cls in (value for value in vars(module).values() if isinstance(value, type)):
        for kind in KINDS:
            static, read = inspect.getattr_static(cls, kind), getattr(cls, kind)
            facts = [use(cls(), kind), [isinstance(static, k) for k in (staticmethod, classmethod, property)]]
            if callable(read):
                questions = (
                    inspect.iscoroutinefunction,
                    inspect.isgeneratorfunction,
                    inspect.isasyncgenfunction,
                )
                facts += [ask(read) for ask in questions]
                facts += [
                    read.__name__,
                    inspect.signature(getattr(cls(), kind)),
                    pickle.loads(pickle.dumps(read)) == read,
                ]
                facts += [inspect.getfullargspec(read)] if kind != "memoised" else []
            seen[cls.__name__, kind] = facts
    return seen


def through(wrapped, instance, args, kwargs):
    assert instance is None or wrapped.__self__ is instance
    assert wrapped.__name__ in KINDS
    return wrapped(*args, **kwargs)


@pytest.mark.parametrize("seed", range(16))
def test_random_hierarchies_behave_the_same_under_pass_through_wrappers(seed, monkeypatch):
    rng = random.Random(seed)
    for _ in range(12):
        sources, early = hierarchy(rng), rng.randint(2, 7)  # the other classes are defined after the patches
        targets = [f"C{rng.randrange(early)}.{rng.choice(list(KINDS))}" for _ in range(16)]
        seen, calls, slots = [], set(), Slots()
        for wrapped in [], targets:
            module = types.ModuleType("family")
            monkeypatch.setitem(sys.modules, "family", module)
            exec(
                "import functools, itertools\ncount = itertools.count()\n" + "".join(sources[:early]),
                vars(module),
            )
            before = [dict(vars(getattr(module, f"C{at}"))) for at in range(early)]
            for at, target in enumerate(wrapped):
                patch = Patch(f"family:{target}", "wrap", "tests:through")
                slots.add(
                    module, Layer(f"h{at}", patch, through, (at, 0), lambda t=target, c=calls: c.add(t))
                )
            exec("".join(sources[early:]), vars(module))
            seen.append(observe(module))
        assert {key: seen[1][key] for key in seen[0] if seen[0][key] != seen[1][key]} == {}, (
            targets,
            "".join(sources),
        )
        assert calls == set(targets)
        slots.remove(lambda layer: True)
        assert [dict(vars(getattr(module, f"C{at}"))) for at in range(early)] == before


THINGS = """
    import abc, functools, random
    from os import getpid
    from toy.core import f as exported

    class Counter:
        count = 0
        def __call__(self): self.count += 1
        def __len__(self): return self.count

    counter, partial, bound = Counter(), functools.partial(int, "7"), random.Random(0).getstate

    class Shape(abc.ABC):
        @abc.abstractmethod
        def area(self): ...
        @functools.cached_property
        def first(self): return True
        @functools.cached_property
        def second(self): return True
        async def load(self): return 1
        def parts(self): yield 1

    class Flat(Shape): ...

    class Sized(tuple):
        def __new__(cls, size): return super().__new__(cls, [size])

    class Plain:
        def __init__(self, size): self.size = size
"""


def test_other_callables_keep_their_state_and_their_pickles(project):
    project.write("lib/toy/things.py", THINGS)
    project.write(
        "conf/mine.py",
        """
        import functools

        def through(wrapped, instance, args, kwargs): return wrapped(*args, **kwargs)
        def false(self): return False

        @functools.cached_property
        def cached(self): return []
        """,
    )
    wrapped = "counter partial bound getpid exported Flat.area Sized.__init__ Plain.__new__ Plain.__repr__"
    others = [
        ("Shape.first", "replace", "mine:false"),
        ("Shape.second", "replace", "mine:cached"),
        ("Shape.third", "add", "mine:cached"),
        ("Plain.extra", "add", "mine:false"),
        ("Shape.load", "replace", "radiance_hooks:noop"),
        ("Shape.parts", "replace", "radiance_hooks:noop"),
    ]
    patches = [*((name, "wrap", "mine:through") for name in wrapped.split()), *others]
    project.configure(hook("all", *((f"toy.things:{name}", *rest) for name, *rest in patches)))
    project.run(
        f"""
        import asyncio, pickle, radiance_hooks
        from unittest import mock
        from toy.things import *

        class Square(Shape):
            def area(self): return 4

        class Tile(Flat, Square): ...

        tile = Tile()
        assert (tile.area(), tile.first, tile.second, tile.third) == (4, False, [], []) and tile.third is tile.third
        assert asyncio.run(tile.load()) is None and list(tile.parts()) == []
        with mock.patch.object(Square, "area", lambda self: 9):
            assert tile.area() == 9
        counter()
        assert counter.count == len(counter) == len(pickle.loads(pickle.dumps(counter))) == 1
        assert isinstance(counter, Counter) and partial.args == ("7",) and Sized(3) == (3,) and repr(Plain(3))
        for function in partial, bound, getpid, Plain(1).extra:
            assert pickle.loads(pickle.dumps(function))() == function()
        assert pickle.loads(pickle.dumps(exported))(1) == 2
        assert len(radiance_hooks.status()["all"].calls) == {len(patches)}
        """,
        RADIANCE_STRICT="1",
    )


def test_a_wrapped_callable_object_can_be_copied(project):
    project.write(
        "lib/toy/scale.py",
        "class Scale:\n    def __call__(self, x): return self.by * x\n\nf = Scale()\nf.by = 2",
    )
    project.configure(hook("plus", ("toy.scale:f", "wrap", "add_100")))
    project.run("""
        import copy
        from toy.scale import f

        for twin in copy.copy(f), copy.deepcopy(f):
            twin.by = 3
            assert (f(1), twin(1)) == (102, 3)
    """)
