"""`convert`: survey a copy of the network, make a plan, apply it, and verify the result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from torch import nn

from uqconvert.checkpoints.architectures import (
    data_config,
    known_class_names,
    pop_published,
    remember,
    stated_data_config,
)
from uqconvert.checkpoints.image_processors import reads_images
from uqconvert.checkpoints.libraries.purposes import refuse_detector, refuse_unsupported, with_head
from uqconvert.conversion.heads import with_resized_head
from uqconvert.conversion.origins import origin_of
from uqconvert.conversion.planning import _other_outputs, parameter_count, plan_for
from uqconvert.conversion.preparing import check_rebuilds, example_and_preprocessing
from uqconvert.conversion.verification import check_conversion, check_ending
from uqconvert.data.preprocessing import ImagePreprocessing, Preprocessing
from uqconvert.engine.graph.copying import unwrapped, working_copy
from uqconvert.engine.graph.endings import reach_logits
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.graph.plan import Ending
from uqconvert.engine.graph.regions import settle_frozen
from uqconvert.engine.graph.rewriting import module_at
from uqconvert.engine.graph.survey import Survey, survey
from uqconvert.engine.making_up import made_up_probe
from uqconvert.engine.noise import seeded_construction
from uqconvert.engine.probe import Probe, exactly
from uqconvert.engine.sampler import Sampler
from uqconvert.errors import UQError
from uqconvert.methods import method_class
from uqconvert.methods.base import CompositeMethod, Composition, Method, Setup
from uqconvert.model.outputs import refuse_outputs
from uqconvert.model.source import weights_checksum
from uqconvert.model.state import Fit, Schema, State
from uqconvert.model.uncertain import UncertainModel
from uqconvert.options import check_names, options_of
from uqconvert.tasks import Task, task_class, task_for


def convert(
    net: nn.Module | Sequence[nn.Module],
    method: str | Method,
    *,
    example_input: Any = None,
    task: str | None = None,
    preprocessing: Preprocessing | Mapping[str, Any] | None = None,
    class_names: Sequence[str] | None = None,
    num_classes: int | None = None,
    tokenizer: Any = None,
    text: str | Sequence[str] = (),
    seed: int = 0,
    public_example: bool = False,
    **options: Any,
) -> UncertainModel:
    """Return a copy of `net` that knows when it is unsure, in eval mode. `net` is left untouched.

    `method` is a name, such as "source" or "abnn", or an instance, such as `uq.ABNN(modes=3)`. `ensemble` also takes a
    list of networks, and `moments` a converted model. `options` are the method's and the task's.

    - `example_input` is a batch that `net` takes. Library models and plain stacks of layers need none. A saved file
      holds made-up inputs of the same form, unless `public_example` says that it may hold this batch's own values.
    - `task` is classification (the default), binary, multilabel, segmentation, tokens, regression, span,
      generation, transcription or detection. A library's class sets it.
    - `preprocessing` overrides the network's own settings, and `class_names` are in the order of the outputs.
    - `num_classes` gives the network a new, untrained head. `seed` decides how new parameters start.
    - `tokenizer` is for a network that reads text and brings none, and `text` names a table's text column, or two.

        model = uq.convert(timm.create_model("resnet50", pretrained=True), "abnn", modes=3)
    """
    sources: list[Any] = list(net) if isinstance(net, list | tuple) else [net]
    for each in sources:
        _require_network(each)
    task = task_for(sources, task)
    method, task_options = _split_options(method, task or "classification", options)
    _check_suits(method, task_class(task or "classification")(**task_options))
    common: dict[str, Any] = {
        "example_input": example_input,
        "task": task,
        "preprocessing": preprocessing,
        "class_names": class_names,
        "tokenizer": tokenizer,
        "text": text,
        "public_example": public_example,
    }

    def convert_part(*arguments: Any, **own: Any) -> UncertainModel:
        settings: dict[str, Any] = common | {"num_classes": num_classes, "seed": seed} | task_options | own
        part = convert(*arguments, **settings)
        _check_takes_graphs(method, part.origin.probe.whole)
        return part

    with seeded_construction(seed):
        if isinstance(method, CompositeMethod) and (composition := method.gather(sources, convert_part)):
            if task not in (None, own := composition.parts[0].task.name):
                raise UQError(f"The converted model is for {own}, not {task}.", "Leave the task out.")
            return _composed(composition.method or method, composition, example_input)
        if len(sources) != 1:
            raise UQError(
                f"{method.name} converts one network.", "Pass one; or use ensemble, which joins several."
            )
        if isinstance(sources[0], UncertainModel):
            raise UQError(
                "The model is already converted, and this needs a plain network.",
                "Pass the checkpoint, the name or the module that it was made from.",
            )
        chosen = task_class(task or "classification")(**task_options)
        if chosen.has_words and num_classes is not None:
            raise UQError(f"A {chosen.name} model has no classes.", "Leave out --num-classes (num_classes=).")
        source = with_head(
            unwrapped(sources[0]), num_classes, chosen.has_classes, pooled=chosen.output_axis == 1
        )
        if source is not unwrapped(sources[0]):
            known = unwrapped(sources[0])
            is_unread = reads_images(known) and stated_data_config(known) is None
            remember(source, data=None if is_unread else data_config(known))
        copy, example, resolved = _copy_and_example(
            source, chosen, example_input, preprocessing, tokenizer, text
        )
        settle_frozen(copy, method.train_frozen)
        ending = reach_logits(copy, example) if chosen.has_classes else None
        found = survey(copy, example)
        is_public = public_example or example_input is None
        return _converted(
            source, found, ending, method, chosen, resolved, class_names, num_classes, is_public
        )


def _require_network(source: Any) -> None:
    refuse_outputs(source, "A method")
    if isinstance(source, nn.Module):
        return
    is_weights = isinstance(source, str | PathLike | Mapping)
    raise UQError(
        f"Only a torch.nn.Module can be converted, and this is a {type(source).__name__}.",
        "Build the network and load its weights first, or give the file or the name to the command line."
        if is_weights
        else "For any other model, calibrate what it returns: uq.from_outputs takes 'logits', 'probabilities' or 'values'.",
    )


def survey_source(
    source: nn.Module, example_input: Any, preprocessing: Any, tokenizer: Any = None
) -> tuple[Survey, Preprocessing | None]:
    task = task_class(task_for([source], None) or "classification")()
    net, example, resolved = _copy_and_example(source, task, example_input, preprocessing, tokenizer, ())
    return survey(net, example), resolved


def _copy_and_example(
    source: nn.Module,
    task: Task,
    example_input: Any,
    preprocessing: Any,
    tokenizer: Any,
    text: str | Sequence[str],
) -> tuple[nn.Module, Inputs, Preprocessing | None]:
    net = working_copy(source)
    refuse_unsupported(type(net))
    if task.has_likelihood:
        refuse_detector(net, task.name)
    published, net = pop_published(net), task.adapted(net)
    example, resolved = example_and_preprocessing(
        unwrapped(source), net, task, example_input, preprocessing, tokenizer, text
    )
    if published:
        check_rebuilds(published, unwrapped(source), net, task, example)
    return net, example, resolved


def _split_options(method: str | Method, task: str, options: dict[str, Any]) -> tuple[Method, dict[str, Any]]:
    cls = type(method) if isinstance(method, Method) else method_class(method)
    of_method, of_task = ([field.name for field in options_of(owner)] for owner in (cls, task_class(task)))
    check_names(cls.name, options, of_method + of_task)
    own = {name: value for name, value in options.items() if name in of_method}
    configured = replace(method, **own) if isinstance(method, Method) else cls(**own)
    return configured, {name: value for name, value in options.items() if name not in own}


def _converted(
    source: nn.Module,
    found: Survey,
    ending: Ending | None,
    method: Method,
    task: Task,
    preprocessing: Preprocessing | None,
    class_names: Sequence[str] | None,
    num_classes: int | None,
    is_public: bool,
) -> UncertainModel:
    _check_takes_graphs(method, found.example.whole)
    found, task, head = with_resized_head(found, task, num_classes)
    task, preprocessing = task.for_preprocessing(found.net, preprocessing)
    check_ending(found, ending, task)
    names = _class_names(class_names, None if num_classes else known_class_names(source), task)
    probe = (
        Probe.of(found.example.resized(2), exactly) if is_public else made_up_probe(found.net, found.example)
    )
    origin = origin_of(source, found, probe, task, holds_source=num_classes is None)
    if task.has_masks and isinstance(preprocessing, ImagePreprocessing):
        preprocessing = preprocessing.uncropped()
    plan = plan_for(method, found, head, ending, task)
    if task.has_likelihood:
        plan = replace(plan, notes=(*plan.notes, *_other_outputs(found, ending)))
    sampler = build_sampler(method, Setup(found.net, plan, task, found.example))
    plan = replace(plan, added_parameters=parameter_count(sampler) - plan.source_parameters)
    state = State(task, Schema(preprocessing, names), Fit(untrained_head=num_classes is not None))
    model = UncertainModel(sampler, method, plan, origin, state)
    method.prepare(model)
    model.origin = replace(origin, weights=weights_checksum(sampler.source_net()))
    check_conversion(model, found.example, found.output)
    return model


def _check_suits(method: Method, task: Task) -> None:
    if method.needs_likelihood and not task.has_likelihood:
        raise UQError(
            f"{method.name} cannot convert a {task.name} model, since {method.needs_likelihood}.",
            "Use source, mc-dropout, abnn, batch-ensemble, lora-ensemble or tradi.",
        )


def _check_takes_graphs(method: Method, is_graph: bool) -> None:
    if is_graph and (not method.takes_graphs or method.views):
        raise UQError(
            f"{'Views need' if method.views else f'{method.name} needs'} inputs that can be cut into examples, and these are a graph's.",
            "Use another method, such as mc-dropout, batch-ensemble, ensemble or swag.",
        )


def build_sampler(method: Method, setup: Setup) -> Sampler:
    setup.net.requires_grad_(False)
    if setup.plan.head is not None:
        module_at(setup.net, setup.plan.head.path).requires_grad_(True)
    frozen, sampler = setup.frozen(), method.build(setup)
    for tensor in frozen:
        tensor.requires_grad_(False)
    return sampler.eval()


def _composed(method: CompositeMethod, composition: Composition, example_input: Any) -> UncertainModel:
    first, parts = composition.parts[0], composition.parts
    _check_takes_graphs(method, first.origin.probe.whole)
    plan = replace(composition.plan, method=method.name, ending=first.plan.ending)
    if method.shares_views and not method.views and any(part.method.views for part in parts):
        method = replace(method, views=True)
        plan = replace(plan, notes=(*plan.notes, "A model that it is made of uses views, so all of it does."))
    sampler, fit = (
        method.compose(parts),
        Fit(untrained_head=any(part.fitted.untrained_head for part in parts)),
    )
    model = UncertainModel(sampler, method, plan, first.origin, State(first.state.task, first.schema, fit))
    method.prepare_composed(model, example_input)
    if sampler.is_fitted():
        model.require_spread()
    return model


def _class_names(
    given: Sequence[str] | None, known: tuple[str, ...] | None, task: Task
) -> tuple[str, ...] | None:
    classes = task.reader.classes
    if given is None:
        return known if known is not None and len(known) == classes else None
    if len(given) != classes:
        raise UQError(
            f"There are {len(given)} class names for {classes} classes.",
            "Give one for each, in order, or set --num-classes (num_classes=).",
        )
    return tuple(map(str, given))
