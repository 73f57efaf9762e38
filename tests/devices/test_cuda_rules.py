"""What CUDA would refuse or pay for, as far as a processor can show it."""

import gc

import pytest
import torch
from text_models import network, tokenizer
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

import uqconvert as uq
from uqconvert import distributed, hardware
from uqconvert.checkpoints.pretrained import from_folder


@pytest.mark.parametrize("method", ["source", "mc-dropout", "batch-ensemble", "moments"])
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_move_frees_the_old_weights(method, calibrated):
    x, y = torch.randn(60, 4), torch.arange(60) % 2
    model = uq.convert(nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2)), method)
    (uq.calibrate(model, (x, y)) if calibrated else model).predict(x)
    storages = [StorageWeakRef(each.untyped_storage()) for each in model.parameters()]
    model.double()
    gc.collect()
    assert all(each.expired() for each in storages)


@pytest.mark.parametrize("name", ["GPT2ForSequenceClassification", "RobertaForSequenceClassification"])
def test_no_position_past_the_last_is_looked_up(name):
    class Watching(TorchFunctionMode):
        excess = []

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is nn.functional.embedding and type(args[0]) is torch.Tensor:
                self.excess.append(int(args[0].max()) - len(args[1]))
            return func(*args, **kwargs or {})

    ids = torch.randint(1, 20, (2, 38))
    with Watching():
        uq.convert(network(name), "source", example_input={"input_ids": ids, "attention_mask": ids.sign()})
    assert max(Watching.excess) < 0


@pytest.mark.parametrize("job", ["synthesis", "hmc", "gradient of the input"])
def test_no_recurrent_layer_is_differentiated_through_cudnn_in_eval_mode(job):
    with_cudnn = []

    class Recurrent(nn.GRU):
        def forward(self, x):
            output = super().forward(x)[0]
            if output.requires_grad and not self.training:
                with_cudnn.append(torch.backends.cudnn.enabled)
            return output

    x, y = torch.randn(16, 3, 4), torch.arange(16) % 2
    layers = nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), Recurrent(4, 4, batch_first=True), nn.BatchNorm1d(3)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 2)).eval()
    options = {"members": 2, "chains": 1, "warmup": 1, "draws": 4, "steps": 1} if job == "hmc" else {}
    method = job if job == "hmc" else "abnn"
    model = uq.convert(net, method, example_input=x, start="all", **options)
    with_cudnn.clear()
    if job == "gradient of the input":
        model(x.requires_grad_())
    else:
        uq.finetune(model, None if job == "synthesis" else (x, y), 1, progress=False)
    assert with_cudnn and not any(with_cudnn) and torch.backends.cudnn.enabled


@pytest.mark.parametrize(("current", "expected"), [(0, [3]), (2, [])])
def test_each_process_of_a_users_own_group_takes_its_own_gpu(monkeypatch, current, expected):
    taken = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(distributed, "uses_nccl", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: torch.zeros(0))
    hardware.resolve_device("cuda")
    assert taken == expected


@pytest.mark.skipif(not hasattr(PreTrainedModel, "use_kernels"), reason="this transformers fetches none")
def test_no_kernel_is_fetched_from_a_hub(tmp_path):
    net = network()
    net.save_pretrained(tmp_path)
    # The library's own loader may switch them on.
    model = uq.convert(type(net).from_pretrained(tmp_path), "source", tokenizer=tokenizer())
    assert not model.sampler.net.use_kernels and not from_folder(tmp_path).use_kernels


@pytest.mark.parametrize("method", ["abnn", "batch-ensemble"])
def test_a_training_step_reads_nothing_between_its_forward_and_backward_passes(method):
    events = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("item", "__bool__", "tolist", "backward", "cross_entropy", "batch_norm"):
                events.append(func.__name__)
            return func(*args, **kwargs or {})

    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).eval()
    model, data = uq.convert(net, method, start="all"), (torch.randn(24, 4), torch.arange(24) % 2)
    with Noting():
        uq.finetune(model, data, 1, lr=1e-3, batch_size=8, progress=False)
    steps = [part.rpartition("batch_norm")[2] for part in " ".join(events).split("backward")[:-1]]
    assert len(steps) == 3 and all(set(step.split()) == {"cross_entropy"} for step in steps)
