"""Runs one update function eagerly, compiled for a CPU, or as a CUDA graph. All use of torch's compiler is here.

The function is a method of the model. It first runs eagerly, which shows the attributes that it reads. It is then
traced, with autograd and the optimizers, into one graph whose inputs are the batch, all weights and optimizer states,
and every float setting. AOTInductor compiles that graph into a library, which is cached on disk.
"""

import hashlib
import logging
import math
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import stable_baselines3
import torch as th
from filelock import FileLock
from gymnasium import spaces
from torch import nn
from torch.overrides import TorchFunctionMode

from sb3_ext.common.rng import preserve_rng_state
from sb3_ext.d4pg.change_detection import find_hooks
from sb3_ext.d4pg.optimizers import Soap

logger = logging.getLogger(__name__)

# More distinct graphs than this mean that some setting changes all the time.
MAX_GRAPHS = 8
# Code from elsewhere may depend on Python state, which a graph would ignore.
LIBRARY_PACKAGES = ("torch", "stable_baselines3", "sb3_ext")
# The traceable branch of torch's Adam divides by the learning rate.
MIN_LEARNING_RATE = 1e-30
# Apart from the first, which keeps torch's random streams, these change only the rounding and the allocations.
CPU_OPTIONS = {
    "fallback_random": True,
    "memory_planning": True,
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.simd_horizontal_reduction": True,
    "cpp.sqrt_without_errno": True,
    "cpp.vec_exp_u20": True,
}
_PLAIN_TYPES = (bool, int, float, str, tuple, list, type(None))

type Outputs = dict[str, th.Tensor]
type Executable = Callable[[list[th.Tensor]], Sequence[th.Tensor]]


class CompilationError(RuntimeError):
    """The update cannot be compiled."""


class UpdateCall(NamedTuple):
    """`getattr(model, method_name)(batch, *flags)`, which changes only the tensors of `model`, `root` and `optimizers`.

    The fields of `batch`, a named tuple, are tensors, dicts of tensors or None.
    """

    model: Any
    method_name: str
    batch: Any
    flags: tuple[bool, ...]
    root: nn.Module
    optimizers: Sequence[th.optim.Optimizer]


class CompiledUpdate:
    """The compiled forms of one model's update: one for each combination of flags and batch layout."""

    def __init__(self) -> None:
        self._programs: dict[tuple, _Program] = {}
        self._executables: dict[str, Executable] = {}
        self.failure: CompilationError | None = None

    def __reduce__(self) -> tuple:
        return type(self), ()

    def invalidate(self) -> None:
        """Call this when a module or an optimizer has changed."""
        self._programs.clear()
        self.failure = None

    def run(self, call: UpdateCall) -> Outputs | None:
        """Make the update, or return None if it must be captured first."""
        tensors = flatten_batch(call.batch)
        program = self._programs.get(_get_signature(call, tensors))
        return program.run(call, tensors) if program is not None and program.is_valid_for(call.model) else None

    def capture(self, call: UpdateCall, allow_user_code: bool) -> Outputs:
        """Make the update eagerly, and prepare its compiled form. If that is impossible, `failure` says why."""
        attributes: dict[str, Any] = {}
        outputs = getattr(_make_proxy(call.model, vars(call.model), attributes), call.method_name)(
            call.batch, *call.flags
        )
        tensors = flatten_batch(call.batch)
        program = _Program(call, attributes, list(outputs))
        try:
            program.executable = self._get_executable(call, program, allow_user_code)
            self._programs[_get_signature(call, tensors)] = program
        except CompilationError as error:
            self.failure = error
        except Exception as error:  # torch's compiler has no common base class for its errors
            self.failure = CompilationError(f"{type(error).__name__}: {str(error).strip()[:500]}")
            self.failure.__cause__ = error
        return outputs

    def _get_executable(self, call: UpdateCall, program: _Program, allow_user_code: bool) -> Executable:
        if hook := next(find_hooks(call.root, call.optimizers), None):
            raise CompilationError(hook)
        if "logger" in program.attributes or "__setattr__" in program.attributes:
            raise CompilationError("it logs, or assigns to an attribute of the model")
        user_code = next(_find_user_code(call, program.attributes), None)
        if user_code and not allow_user_code:
            raise CompilationError(f"it runs {user_code}, which only compile=True captures")
        # Tracing takes a second, so the library's own update is identified by its settings and source instead.
        graph = trace_update(call, program) if user_code else None
        key = _compute_cache_key(call, program, graph)
        if key not in self._executables and len(self._executables) >= MAX_GRAPHS:
            raise CompilationError(f"its modules or settings have changed {MAX_GRAPHS} times")
        inputs = program.get_inputs(flatten_batch(call.batch))
        if inputs[0].is_cuda:  # a CUDA graph holds the addresses of its inputs, so it cannot be reused
            self._executables[key] = _capture_cuda_graph(graph or trace_update(call, program), inputs, program)
        elif key not in self._executables:
            self._executables[key] = _load_library(key, lambda: graph or trace_update(call, program), inputs)
        return self._executables[key]


class _Program:
    """An executable, with the tensors and settings that it is bound to."""

    executable: Executable

    def __init__(self, call: UpdateCall, attributes: dict[str, Any], output_names: list[str]) -> None:
        self.attributes = attributes
        self.output_names = output_names
        self.float_names = [name for name, value in attributes.items() if isinstance(value, float)]
        self._constants = {name: value for name, value in attributes.items() if name not in self.float_names}
        self._constants.pop("__setattr__", None)
        self.groups = [group for optimizer in call.optimizers for group in optimizer.param_groups]
        candidates = [*call.root.parameters(), *call.root.buffers(), *attributes.values()]
        candidates.extend(value for module in call.root.modules() for value in vars(module).values())
        for optimizer in call.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    state = optimizer.state.get(parameter, {})
                    candidates.extend(state[key] for key in sorted(state))
        self.state = list({id(value): value for value in candidates if isinstance(value, th.Tensor)}.values())
        self._floats = self._get_floats(call.model)
        self.float_tensor = th.tensor(self._floats, device=self.state[0].device)
        self._bound_inputs = [self.float_tensor, *(tensor.detach() for tensor in self.state)]

    def is_valid_for(self, model: Any) -> bool:
        for name, value in self._constants.items():
            current = getattr(model, name)
            if current is not value and (isinstance(value, th.Tensor | tuple | list | dict) or current != value):
                return False
        return all(isinstance(getattr(model, name), int | float) for name in self.float_names)

    def get_inputs(self, batch_tensors: list[th.Tensor]) -> list[th.Tensor]:
        return [*batch_tensors, *self._bound_inputs]

    def run(self, call: UpdateCall, batch_tensors: list[th.Tensor]) -> Outputs:
        if (floats := self._get_floats(call.model)) != self._floats:
            self._floats = floats
            self.float_tensor.copy_(th.tensor(floats), non_blocking=True)
        outputs = self.executable(self.get_inputs(batch_tensors))
        for optimizer in call.optimizers:
            if isinstance(optimizer, Soap):
                for group in optimizer.param_groups:
                    optimizer.update_bases(group)
        return dict(zip(self.output_names, outputs, strict=True))

    def _get_floats(self, model: Any) -> list[float]:
        learning_rates = [max(float(group["lr"]), MIN_LEARNING_RATE) for group in self.groups]
        return learning_rates + [float(getattr(model, name)) for name in self.float_names]


def flatten_batch(batch: tuple) -> list[th.Tensor]:
    """The batch's tensors. torch's generic flattening would take a tenth of a small update."""
    tensors: list[th.Tensor] = []
    for field in batch:
        if isinstance(field, dict):
            tensors.extend(value.contiguous() for value in field.values())
        elif field is not None:
            tensors.append(field.contiguous())
    return tensors


def trace_update(call: UpdateCall, program: _Program) -> th.fx.GraphModule:
    """The update as one graph of tensor operations. Raises an error if it reads a tensor's value on the host."""
    from torch.fx.experimental.proxy_tensor import make_fx

    # The tracer recognizes tensors by identity, so modules and optimizers use the graph's inputs without being told.
    def update(*inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        remaining = iter(inputs)
        fields = [
            {key: next(remaining) for key in field}
            if isinstance(field, dict)
            else field is not None and next(remaining)
            for field in call.batch
        ]
        batch = type(call.batch)(*(None if field is False else field for field in fields))
        floats = next(remaining).unbind()
        settings = vars(call.model) | dict(zip(program.float_names, floats[len(program.groups) :], strict=True))
        with _use_traceable_optimizers(program.groups, floats), _RejectHostReads():
            outputs = getattr(_make_proxy(call.model, settings, {}), call.method_name)(batch, *call.flags)
        return tuple(output.detach() for output in outputs.values())

    with _preserve_values(program.state):
        graph = make_fx(update, _DECOMPOSITIONS)(*flatten_batch(call.batch), program.float_tensor, *program.state)
    call.root.zero_grad()
    return graph


def _decompose_power(base: float, exponent: th.Tensor) -> Any:
    """The compiler computes an `exp` of Adam's step count once, but a `pow` again for every weight."""
    return th.exp(exponent * math.log(base)) if base > 0 else NotImplemented


def _decompose_silu_gradient(gradient: th.Tensor, inputs: th.Tensor) -> th.Tensor:
    """The compiler has a faster kernel for `exp` than for `sigmoid`."""
    sigmoid = 1 / (1 + th.exp(-inputs.float()))
    return (gradient * sigmoid * (1 + inputs * (1 - sigmoid))).to(gradient.dtype)


_DECOMPOSITIONS: dict[Any, Callable] = {
    th.ops.aten.pow.Scalar: _decompose_power,
    th.ops.aten.silu_backward.default: _decompose_silu_gradient,
}


class _RejectHostReads(TorchFunctionMode):
    """The tracer notices `item()`, but would take the results of these methods for constants."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (th.Tensor.numpy, th.Tensor.tolist, th.Tensor.__array__):
            raise CompilationError(f"it calls Tensor.{function.__name__}")
        return function(*args, **(kwargs or {}))


@contextmanager
def _use_traceable_optimizers(groups: list[dict[str, Any]], learning_rates: Sequence[th.Tensor]) -> Iterator[None]:
    """With `differentiable`, torch's optimizers use only tensor operations, which the compiler can fuse."""
    originals = [dict(group) for group in groups]
    for group, learning_rate in zip(groups, learning_rates, strict=False):
        overrides = {"fused": False, "foreach": False, "differentiable": True}
        group.update({key: value for key, value in overrides.items() if key in group}, lr=learning_rate)
    try:
        yield
    finally:
        for group, original in zip(groups, originals, strict=True):
            group.update(original)


@contextmanager
def _preserve_values(tensors: list[th.Tensor]) -> Iterator[None]:
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        with preserve_rng_state(tensors[0].device):
            yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.detach().copy_(copy)


def _make_proxy(model: Any, instance_dict: dict[str, Any], accessed: dict[str, Any]) -> Any:
    """An object of the model's class, with `instance_dict` as its attributes, that records their use in `accessed`."""

    class Proxy(type(model)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if not name.startswith("__"):
                accessed.setdefault(name, getattr(model, name))
            return value

        def __setattr__(self, name: str, value: Any) -> None:
            accessed["__setattr__"] = name
            super().__setattr__(name, value)

    proxy = object.__new__(Proxy)
    object.__setattr__(proxy, "__dict__", instance_dict)
    return proxy


def _find_user_code(call: UpdateCall, attributes: dict[str, Any]) -> Iterator[str]:
    owners = [*list(call.root.modules())[1:], *call.optimizers]
    values = [*attributes.values(), *(value for owner in owners for value in vars(owner).values())]
    functions = [value for value in values if callable(value) and not isinstance(value, nn.Module)]
    for code in (*map(type, owners), *functions):
        if (getattr(code, "__module__", None) or "torch").partition(".")[0] not in LIBRARY_PACKAGES:
            yield getattr(code, "__qualname__", repr(code))


def _get_signature(call: UpdateCall, tensors: list[th.Tensor]) -> tuple:
    fields = (tuple(field) if isinstance(field, dict) else field is None for field in call.batch)
    return call.flags, *fields, *((tensor.shape, tensor.dtype) for tensor in tensors)


def _compute_cache_key(call: UpdateCall, program: _Program, graph: th.fx.GraphModule | None) -> str:
    indices = {id(tensor): index for index, tensor in enumerate(program.state)}

    def describe(value: Any) -> Any:
        if isinstance(value, th.Tensor):
            return indices.get(id(value))
        if isinstance(value, spaces.Space):  # it decides which keys are read, and how they are encoded
            return repr(value)
        if isinstance(value, dict):
            return [(describe(key), describe(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return list(map(describe, value))
        return value if isinstance(value, _PLAIN_TYPES) else getattr(value, "__qualname__", type(value).__qualname__)

    modules = [
        (name, type(module).__qualname__, describe(vars(module)))
        for name, module in list(call.root.named_modules(remove_duplicate=False))[1:]
    ]
    description = [
        _describe_platform(),
        th.get_num_threads(),
        _get_signature(call, flatten_batch(call.batch)),
        [(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in program.state],
        describe(program.attributes | dict.fromkeys(program.float_names, float)),
        modules,
        describe([*call.optimizers, *(sorted((group | {"lr": None}).items()) for group in program.groups)]),
    ]
    if graph is not None:
        description.append(graph.code)
        description.extend(getattr(graph, str(node.target)).tolist() for node in graph.graph.find_nodes(op="get_attr"))
    return hashlib.sha256(repr(description).encode()).hexdigest()[:32]


@cache
def _describe_platform() -> tuple:
    package = Path(__file__).parents[1]
    sources = [path.read_bytes() for path in sorted([*package.glob("d4pg/*.py"), *package.glob("networks.py")])]
    source_hash = hashlib.sha256(b"".join(sources)).hexdigest()
    return (
        source_hash,
        th.__version__,
        stable_baselines3.__version__,
        sys.platform,
        sorted(th.cpu.get_capabilities().items()),
    )


def get_cache_directory() -> Path:
    """Where compiled updates are stored: `sb3_ext` in torch's cache, which `TORCH_HOME` sets."""
    return Path(th.hub.get_dir()).parent / "sb3_ext"


def _load_library(key: str, get_graph: Callable[[], th.fx.GraphModule], inputs: list[th.Tensor]) -> Executable:
    # AOTInductor's documented entry points are in torch._inductor.
    from torch._inductor import aoti_compile_and_package, aoti_load_package, config

    path = get_cache_directory() / f"{key}.pt2"
    if not path.exists():
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else list(filter(None, config.cpp.cxx))
        if not any(map(shutil.which, compilers)):
            raise CompilationError(f"no C++ compiler was found (looked for {', '.join(compilers)}; CXX sets it)")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")), warnings.catch_warnings(action="ignore"):
            if not path.exists():  # another process may have compiled it meanwhile
                graph = get_graph()
                logger.warning("Compiling D4PG's update, which takes about a minute. It is cached in %s", path.parent)
                partial_path = path.with_suffix(".partial.pt2")
                with preserve_rng_state(inputs[0].device):
                    exported = th.export.export(graph, tuple(tensor.clone() for tensor in inputs))
                    options = dict(CPU_OPTIONS)  # torch adds to it
                    aoti_compile_and_package(exported, package_path=str(partial_path), inductor_configs=options)
                partial_path.replace(path)
    # The wrapper around the loader parses the input specification on every call, which takes longer than the update.
    return aoti_load_package(str(path), run_single_threaded=True).loader.boxed_run


def _capture_cuda_graph(graph: th.fx.GraphModule, inputs: list[th.Tensor], program: _Program) -> Executable:
    logger.warning("Compiling D4PG's update into a CUDA graph, which takes up to a minute")
    batch_count = len(inputs) - len(program.state) - 1
    static_batch = [tensor.clone() for tensor in inputs[:batch_count]]
    static_inputs = [*static_batch, *inputs[batch_count:]]
    compiled = th.compile(graph, fullgraph=True, dynamic=False, options={"fallback_random": True})
    cuda_graph = th.cuda.CUDAGraph()
    with th.cuda.device(inputs[0].device), warnings.catch_warnings(action="ignore"):
        stream = th.cuda.Stream()
        with _preserve_values(program.state):
            stream.wait_stream(th.cuda.current_stream())
            with th.cuda.stream(stream):  # compilation and autotuning cannot be captured
                compiled(*static_inputs)
            th.cuda.synchronize()
        with th.cuda.graph(cuda_graph, stream=stream):
            outputs = compiled(*static_inputs)

    def replay(current_inputs: list[th.Tensor]) -> Sequence[th.Tensor]:
        for static, current in zip(static_batch, current_inputs, strict=False):
            static.copy_(current)
        cuda_graph.replay()
        return outputs

    return replay
