"""Make Triton's interpreter compute what a GPU computes.

Left alone, it does bf16 arithmetic on the bit patterns, truncates fp32 to bf16, misrounds some FP8 casts,
and rejects a few constructs that vLLM's kernels use. The mends reach into Triton's private API, so tests
pin Triton, and `tests/testing/test_interpreter.py` checks each of them.
"""

import ast
import functools
import inspect
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter as stock

_NUMPY_TYPES = {
    tl.bfloat16: ml_dtypes.bfloat16,
    tl.float8e4nv: ml_dtypes.float8_e4m3fn,
    tl.float8e5: ml_dtypes.float8_e5m2,
    tl.float8e4b8: ml_dtypes.float8_e4m3fnuz,
    tl.float8e5b16: ml_dtypes.float8_e5m2fnuz,
}


@functools.cache
def install() -> None:
    """Mend the interpreter of this process. Further calls do nothing.

    `TRITON_INTERPRET=1` must be set before Triton is imported; kernels may be defined before or after.
    """
    _use_real_low_precision_types()
    _pass_torch_tensors_to_grids()
    _bind_aliased_builtins()
    _make_loop_variables_tensors()
    _provide_log1p()
    _skip_repeated_work()
    _remember_shapes()


def _use_real_low_precision_types() -> None:
    """Hold bf16 and FP8 values in NumPy types that round correctly, instead of in integers."""
    stock_numpy_type = stock._get_np_dtype
    by_name = {dtype.name: np.dtype(real) for dtype, real in _NUMPY_TYPES.items()}

    def numpy_type(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in by_name:
            by_name[name] = stock_numpy_type(dtype)
        return by_name[name]

    def cast(_builder: Any, source: Any, dtype: Any, rounding: Any = None) -> Any:
        if rounding == stock._ir.ROUNDING_MODE.RTZ:
            raise NotImplementedError("the mended interpreter cannot round toward zero")
        values, target = source.data, numpy_type(dtype)
        if dtype.scalar.is_fp8():  # GPUs saturate where NumPy gives NaN or infinity
            largest = float(ml_dtypes.finfo(target).max)
            values = np.clip(values.astype(np.float32), -largest, largest)
        return stock.TensorHandle(values.astype(target), dtype.scalar)

    def dot(_builder: Any, a: Any, b: Any, accumulator: Any, *_precision: Any) -> Any:
        result_type = accumulator.data.dtype
        wide = np.float32 if accumulator.dtype.scalar.is_fp16() else result_type
        total = a.data.astype(wide) @ b.data.astype(wide) + accumulator.data
        return stock.TensorHandle(total.astype(result_type), accumulator.dtype.scalar)

    def bf16_constant(_builder: Any, value: float) -> Any:
        return stock.TensorHandle(np.array([value], ml_dtypes.bfloat16), tl.bfloat16)

    stock._get_np_dtype = numpy_type
    stock.InterpreterBuilder.cast_impl = cast
    stock.InterpreterBuilder.create_fp_to_fp = cast
    stock.InterpreterBuilder.create_dot = dot
    stock.InterpreterBuilder.get_bf16 = bf16_constant


def _pass_torch_tensors_to_grids() -> None:
    """Give a grid callable the launch's own arguments, as a GPU does: `causal_conv1d` reads them."""
    stock_run = stock.InterpretedFunction.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not warmup:
            if callable(grid):
                grid = grid(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
            grid = tuple(grid)
        return stock_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    stock.InterpretedFunction.run = run


def _bind_aliased_builtins() -> None:
    """Serve module-level aliases such as `exp = tl.exp`, which the interpreter's own patching misses."""
    stock_rewrite = stock.InterpretedFunction.rewrite

    def rewrite(kernel: Any) -> Any:
        if kernel.fn not in kernel.rewritten_fn and not kernel.fn.__module__.startswith("triton."):
            names = kernel.fn.__globals__
            for name, value in list(names.items()):
                if inspect.isfunction(value) and tl.core.is_builtin(value):
                    names[name] = functools.partial(value, _semantic=stock.interpreter_semantic)
        return stock_rewrite(kernel)

    stock.InterpretedFunction.rewrite = rewrite


def _make_loop_variables_tensors() -> None:
    """Allow `i.to(tl.int64)` on a loop variable, by adding `i = i`: the interpreter wraps assigned values."""

    def visit_for(transformer: ast.NodeTransformer, loop: ast.For) -> ast.AST:
        if isinstance(loop.target, ast.Name) and ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
            name = loop.target.id
            assignment = ast.Assign([ast.Name(name, ast.Store())], ast.Name(name, ast.Load()))
            loop.body.insert(0, ast.copy_location(assignment, loop.target))
        return transformer.generic_visit(loop)

    stock.ASTTransformer.visit_For = visit_for


def _provide_log1p() -> None:
    """The interpreter has no libdevice, and vLLM's rejection sampler needs this one function of it."""
    libdevice.log1p = lambda x: tl.tensor(stock.interpreter_builder.unary_op(x.handle, np.log1p), x.type)


def _skip_repeated_work() -> None:
    """For speed: patch the language once per launch and module, and keep no integer-overflow records."""
    stock_patch_language = stock._patch_lang
    patched_modules: set[str] = set()

    def patch_for_launch(function: Any) -> Any:
        patched_modules.clear()
        return stock_patch_language(function)

    def call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
        if helper.fn.__module__ not in patched_modules:
            patched_modules.add(helper.fn.__module__)
            stock_patch_language(helper.fn)
        return helper.rewrite()(*args, **kwargs)

    stock._patch_lang = patch_for_launch
    stock.InterpretedFunction.__call__ = call_helper
    stock.interpreter_builder.options = stock.InterpreterOptions(sanitize_overflow=False)


def _remember_shapes() -> None:
    """For speed: every operation builds types and a tensor, so check and describe each shape only once."""
    stock_block, stock_tensor = tl.block_type.__init__, tl.tensor.__init__
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *shape)) not in blocks:
            stock_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            stock_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
