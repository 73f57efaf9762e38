"""The probe is an input that the network takes, and that does not depend on the values of example_input."""

import json
from dataclasses import asdict, replace

import onnxruntime
import pytest
import text_models
import torch
from engine.test_graphs import Molecules, Nodes, graph
from networks import batch, filled
from problems import generator
from torch import nn
from torch.testing import assert_close

import uqconvert as uq
from uqconvert.conversion.origins import renew_probe

pytestmark = pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")


def whole(low, high, shape, seed):
    return torch.randint(low, high, shape, generator=generator(seed))


class Reading(nn.Module):
    """`read` makes six numbers for each example of the inputs."""

    def __init__(self, read):
        super().__init__()
        self.read, self.words, self.head = read, nn.Embedding(50, 6), nn.Linear(6, 3)

    def forward(self, first, lengths=None):
        return self.head(self.read(self, first, lengths))


def packed(net, ids, lengths):
    rows = nn.utils.rnn.pack_padded_sequence(net.words(ids), lengths, batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(rows, batch_first=True)[0].sum(1)


def codes(net, x, _):
    """A year from 1990 on, a flag and a category."""
    return net.words(x[:, 0] - 1990) + nn.functional.one_hot(x[:, 1], 2).sum(1, True) * net.words(x[:, 2])


def at_marker(net, ids, _):
    return net.words(ids)[ids == 49].view(len(ids), 6)


def in_kelvin(net, x, _):
    assert x.min() > 150 and x.max() < 400
    return x / 300


def tokens(seed, end):
    ids = whole(6, 30, (3, 7), seed).index_fill(1, torch.tensor([6]), end)
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(7) < torch.tensor([[7], [7 - seed], [7]])).long(),
    }


def bart():
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("ffn_dim", 8))
    }
    return text_models.network(
        "BartForSequenceClassification", decoder_attention_heads=2, eos_token_id=33, **sizes
    )


def adjacency(seed):
    edges = (torch.arange(30), torch.randperm(30, generator=generator(seed)))
    return batch((4,), 30, seed), torch.zeros(30, 30).index_put(edges, torch.tensor(0.5)).to_sparse()


CASES = {
    "bert": (text_models.network, lambda s: tokens(s, 3) | {"token_type_ids": whole(0, 2, (3, 7), s)}),
    "bart": (bart, lambda s: tokens(s, 33)),
    "lengths": (lambda: Reading(packed), lambda s: (whole(0, 50, (2, 9), s), torch.tensor([9 - s, s]))),
    "codes": (
        lambda: Reading(codes),
        lambda s: torch.stack([whole(*ends, (2,), s) for ends in ((1995, 2030), (0, 2), (20, 50))], 1),
    ),
    "a required token": (
        lambda: Reading(at_marker),
        lambda s: whole(5, 40, (2, 9), s).index_fill(1, torch.tensor([4]), 49),
    ),
    "pixels": (
        lambda: Reading(lambda net, x, _: x.flatten(1) / 255),
        lambda s: whole(0, 256, (2, 2, 3), s).byte(),
    ),
    "flags": (lambda: Reading(lambda net, x, _: x.float()), lambda s: whole(0, 2, (1, 6), s).bool()),
    "one row": (lambda: Reading(lambda net, x, _: x.log()), lambda s: 1000 * s + batch((6,), 1, s)),
    "a checked range": (lambda: Reading(in_kelvin), lambda s: 280 + 5 * batch((6,), 1, s)),
    "an unread name": (
        lambda: Reading(lambda net, x, _: x),
        lambda s: (batch((6,), 2, s), [f"Ann {s}", "Bo"]),
    ),
    "edges": (Nodes, lambda s: graph(30, s)),
    "a sparse matrix": (Nodes, adjacency),
    "several graphs": (Molecules, lambda s: (*graph(30, s), (torch.arange(30) + s).clamp_max(29) // 6)),
}


@pytest.mark.parametrize("name", CASES)
def test_two_examples_give_one_file_which_loads(name, tmp_path):
    make, example = CASES[name]
    net, files = filled(make()), [tmp_path / f"{seed}.safetensors" for seed in (1, 2)]
    for seed, file in enumerate(files, 1):
        uq.save(model := uq.convert(net, "source", example_input=example(seed)), file)
    assert files[0].read_bytes() == files[1].read_bytes()
    assert_close(uq.load(files[1], net).predict(example(3)).probs, model.predict(example(3)).probs)
    assert model.origin.output.isfinite().all() and model.source_net() is not None


def test_an_export_from_made_up_tokens_reads_masks_and_token_types(tmp_path):
    make, example = CASES["bert"]
    model = uq.convert(make(), "source", example_input=example(1))
    uq.export(model, tmp_path / "m.onnx")
    inputs = {name: each.numpy() for name, each in example(3).items()}
    (probs,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["probs"], inputs)
    assert_close(torch.tensor(probs), model.predict(example(3)).probs, atol=1e-4, rtol=0)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 3)

    def forward(self, x, how):
        return self.head(x.amax(1) if how == "largest" else x.mean(1) * len(how))


def test_a_setting_that_the_network_names_is_kept():
    model = uq.convert(Pooling(), "source", example_input=(batch((4, 6)), "largest"))
    assert model.probe_inputs().args[1] == "largest"


def by_postcode(net, x, _):
    return net.words(torch.tensor([{75011: 0, 13001: 1}[code] for code in x[:, 0].tolist()]))


@pytest.mark.parametrize(
    ("net", "example", "value"),
    [
        (Pooling(), (batch((4, 6)), "Ann Leigh"), "Ann Leigh"),
        (Reading(by_postcode), torch.tensor([[75011]]), "75011"),
    ],
)
def test_a_value_that_cannot_be_made_up_is_kept_only_if_it_is_public(net, example, value):
    with pytest.raises(uq.UQError, match="public_example=True"):
        uq.convert(net, "source", example_input=example)
    model = uq.convert(net, "source", example_input=example, public_example=True)
    assert value in json.dumps(asdict(model.origin.probe))


@pytest.mark.parametrize("method", ["source", "moments", "abnn"])
def test_an_old_probe_is_replaced(method, tmp_path):
    net, example = text_models.network(), tokens(1, 3)
    model = uq.convert(net, method, example_input=example, public_example=True)
    if method == "abnn":
        uq.finetune(model, (example, torch.tensor([0, 1, 0])), epochs=1, progress=False)
    for each in (model, *model.sampler.parts()):
        each.origin = replace(each.origin, probe=replace(each.origin.probe, made_up=False))
    before, held, ids = (
        model.predict(example).probs,
        model.source_net(),
        str(example["input_ids"][0].tolist())[1:-1],
    )
    renew_probe(model)
    uq.save(model, file := tmp_path / "m.safetensors")
    assert ids.replace(" ", "").encode() not in file.read_bytes()
    assert_close((loaded := uq.load(file, net)).predict(example).probs, before)
    assert (loaded.source_net() is None) == (held is None)
