"""Run a model's networks as int8 graphs: in onnxruntime while it is calibrated, and as the same nodes in its export."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from uqconvert.engine.features import Feature, Features
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.runner import DrawPlan, Runner
from uqconvert.engine.sampler import NetworkSampler
from uqconvert.files.export.axes import OpenAxes
from uqconvert.files.export.capturing import captured_function, explaining
from uqconvert.files.export.editing import Builder, tidy
from uqconvert.files.export.int8.quantising import RUNTIME_DOMAIN, quantised
from uqconvert.files.export.translating import Session, translated

_DOMAIN = "uqconvert"
_CENTRE = DrawPlan(1, 1, None)
_INTEGER_OPS = ("QLinearConv", "MatMulIntegerToFloat")


def _draw_names(draws: DrawPlan) -> list[str]:
    return [f"draw_{draws.seed}_{draws.count}_{index}" for index in draws.indices]


def _feature_name(feature: Feature) -> str:
    return f"{'first' if feature.first else 'last'}_input_of_{feature.path}"


class Int8Runner(Runner):
    """It computes in float32 and notes what is asked of it, until `quantise` makes one graph with all of that."""

    def __init__(self, sampler: NetworkSampler, number: int) -> None:
        super().__init__(sampler, sampler.net, sampler.runner.variations)
        self.portable, self.number = True, number
        self.inputs: list[Inputs] = []
        self.plans: dict[Any, DrawPlan] = {}
        self.features: dict[str, Feature] = {}
        self.graph: ir.Model | None = None
        self.keywords: list[str] = []
        self.outputs: dict[str, ir.Value] = {}
        self._session = cache(self._session_for)

    def infer(self, inputs: Inputs, draws: DrawPlan, features: Features | None = None) -> Iterator[Tensor]:
        wanted = {} if features is None else dict(features.wanted)
        if self.graph is None:
            self.inputs.append(inputs)
            self.plans |= {} if draws.seed is None else {draws.key: replace(draws, only=None)}
            self.features |= {
                _feature_name(each): Feature(each.path, first=each.first) for each in wanted.values()
            }
            yield from super().infer(inputs, draws, features)
            return
        # The feature of a layer that does not run stays pending, as it does in float32.
        wanted = {name: each for name, each in wanted.items() if _feature_name(each) in self.outputs}
        names = tuple(dict.fromkeys([*_draw_names(draws), *map(_feature_name, wanted.values())]))
        inputs = replace(inputs, kwargs={key: inputs.kwargs[key] for key in self.keywords})
        run = self._placeholder if torch.compiler.is_exporting() else self._run
        values = dict(zip(names, run(inputs, names), strict=True))
        if features is not None:
            features.values.update(
                {name: each.reduce(values[_feature_name(each)]) for name, each in wanted.items()}
            )
        yield from (values[name][None] for name in _draw_names(draws))

    def quantise(self, axes: OpenAxes, batches: Sequence[Inputs]) -> None:
        """`batches` set the ranges of the activations."""
        with torch.no_grad():
            names = list(self._in_float32(axes.example))
        self.keywords = list(axes.example.kwargs)
        graph = translated(captured_function(self._in_float32, axes), axes, names)
        ordered = (replace(each, kwargs={key: each.kwargs[key] for key in self.keywords}) for each in batches)
        with explaining():
            self.graph = quantised(graph, [[t.numpy() for t in each.tensors()] for each in ordered])
        self.outputs = dict(zip(names, self.graph.graph.outputs, strict=True))

    @property
    def has_integers(self) -> bool:
        return self.graph is not None and any(node.op_type in _INTEGER_OPS for node in self.graph.graph)

    def _in_float32(self, inputs: Inputs, with_draws: bool = True) -> dict[str, Tensor]:
        features, found = Features(self.features) if self.features else None, dict[str, Tensor]()
        for plan in (_CENTRE, *(self.plans.values() if with_draws else ())):
            chunks = Runner.infer(self, inputs, plan, features if plan is _CENTRE else None)
            found |= {name: chunk[0] for name, chunk in zip(_draw_names(plan), chunks, strict=True)}
        return found | ({} if features is None else features.values)

    def _run(self, inputs: Inputs, names: tuple[str, ...]) -> Sequence[Tensor]:
        return self._session(names)([tensor.detach() for tensor in inputs.tensors()])

    def _session_for(self, names: tuple[str, ...]) -> Session:
        assert self.graph is not None
        return Session.of_part(self.graph, [self.outputs[name] for name in names])

    def _placeholder(self, inputs: Inputs, names: tuple[str, ...]) -> Sequence[Tensor]:
        """One node that `insert_int8_networks` replaces. The float32 pass gives only the shapes, and no output needs it."""
        like = self._in_float32(inputs, with_draws=False)
        alike = [like.get(name, like[_draw_names(_CENTRE)[0]]) for name in names]
        return torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::Network",
            inputs.tensors(),
            {"network": self.number, "outputs": list(names)},
            dtypes=[each.dtype for each in alike],
            shapes=[each.shape for each in alike],
            version=1,
        )


def give_int8_runners(model: nn.Module, predict: Callable[[], object]) -> list[Int8Runner]:
    """One for each of `model`'s networks that `predict` runs by its runner."""
    samplers = _samplers(model)
    before, runners = [each.runner for each in samplers], [*map(Int8Runner, samplers, range(len(samplers)))]
    for sampler, runner in zip(samplers, runners, strict=True):
        sampler.runner = runner
    predict()
    for sampler, old, new in zip(samplers, before, runners, strict=True):
        sampler.runner = new if new.inputs else old
    return [each for each in runners if each.inputs]


def _samplers(model: nn.Module) -> list[NetworkSampler]:
    return [each for each in model.modules() if isinstance(each, NetworkSampler)]


def insert_int8_networks(exported: ir.Model, model: nn.Module) -> bool:
    """Put the nodes of `model`'s int8 graphs in the place of their placeholders. Returns whether it has any."""
    graph, samplers = exported.graph, _samplers(model)
    if not (placeholders := [node for node in graph if node.domain == _DOMAIN]):
        return False
    weights: dict[ir.Value, ir.Value] = {}
    for node in placeholders:
        runner = samplers[node.attributes["network"].as_int()].runner
        assert isinstance(runner, Int8Runner) and runner.graph is not None
        inner, add = runner.graph.graph, Builder()
        for name, value in inner.initializers.items():
            if value not in weights:
                weights[value] = ir.val(f"network{runner.number}_{name}", const_value=value.const_value)
                graph.register_initializer(weights[value])
        given = weights | dict(zip(inner.inputs, node.inputs, strict=True))
        found = add.copy(
            inner, [runner.outputs[name] for name in node.attributes["outputs"].as_strings()], given.get
        )
        for old, new in zip(node.outputs, found, strict=True):
            old.replace_all_uses_with(add("Identity", new), replace_graph_outputs=True)
            add.nodes[-1].outputs[0].shape, add.nodes[-1].outputs[0].type = old.shape, old.type
        node.prepend(add.nodes)
    del exported.opset_imports[_DOMAIN]
    exported.opset_imports[RUNTIME_DOMAIN] = 1
    tidy(exported)
    # Two calls of a network on the same inputs share its trunk, and layers that read the same values their rounding.
    passes.DeduplicateInitializersPass()(exported)
    passes.CommonSubexpressionEliminationPass()(exported)
    return True
