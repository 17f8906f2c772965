"""What training scripts do around a compiled model, against the same script in eager torch."""

import copy
import io
import multiprocessing
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import swa_utils
from torch.utils.data import DataLoader, TensorDataset

from tests.fuzzing.tally import finished_calls

pytestmark = pytest.mark.filterwarnings("error:tinyconv")
slow = pytest.mark.slow
COMPILE = partial(torch.compile, backend="tinyconv")


@pytest.fixture(autouse=True)
def programs():
    """Takes the place of this folder's fixture, so that small graphs stay in torch as for users."""
    torch.compiler.reset()


def network():
    stem = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.SiLU(True)
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def dataset(samples=10):
    return TensorDataset(torch.randn(samples, 3, 6, 6), torch.randint(5, (samples,)))


def batches(**options):
    """The last batch is short."""
    return DataLoader(dataset(), 4, shuffle=True, **options)


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, **options)


def train(model, optimiser, loader, criterion=functional.cross_entropy, after_step=lambda: None):
    model.train()
    losses = []
    for x, y in loader:
        optimiser.zero_grad()
        losses.append(criterion(model(x), y))
        losses[-1].backward()
        optimiser.step()
        after_step()
    return losses


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    return [model(x) for x, _ in loader]


def alike(script):
    """A script takes a model and a function that compiles, and gives the tensors to compare."""

    def run(compile_):
        torch.manual_seed(0)
        model = network()
        return [script(model, compile_), list(model.state_dict().values()), torch.rand(1)]

    want = run(lambda function: function)
    with finished_calls() as calls:
        got = run(COMPILE)
    assert calls
    torch.testing.assert_close(got, want, atol=2e-5, rtol=2e-4)


@pytest.fixture
def two_threads():
    """Makes programs start their pool of threads."""
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_start_before_and_after_compiling(start, persistent, two_threads):
    def script(model, compile_):
        workers = {"num_workers": 1, "multiprocessing_context": start, "timeout": 300}
        first, second = (batches(**workers, persistent_workers=persistent) for _ in range(2))
        run, optimiser = compile_(model), sgd(model)
        return train(run, optimiser, first), evaluate(run, second), train(run, optimiser, first)

    alike(script)


@torch.no_grad()
def collate_features(model, compile_, samples):
    """Runs in a worker, and gives the model's results and whether generated code gave them."""
    with finished_calls() as calls:
        features = compile_(model)(torch.stack([x for x, _ in samples]))
    return features, bool(calls)


@slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_worker_calls_a_compiled_model(start, two_threads):
    """A forked one inherits the programs of one shape, and has to compile for another."""
    model, samples = network().eval(), dataset()
    collate = partial(collate_features, model, COMPILE)
    collate([samples[n] for n in range(4)])
    context = multiprocessing.get_context(start)
    options = {"num_workers": 1, "multiprocessing_context": context, "timeout": 300}
    features, ran = zip(*DataLoader(samples, 4, collate_fn=collate, **options), strict=True)
    assert all(ran)
    torch.testing.assert_close(torch.cat(features), model(samples.tensors[0]))


@slow
@pytest.mark.parametrize("wraps_compiled", [False, True])
def test_an_average_of_the_weights(wraps_compiled):
    """The average changes through foreach ops, and shares its graphs with the model."""

    def script(model, compile_):
        run, optimiser, loader, seen = compile_(model), sgd(model), batches(), []
        decay = swa_utils.get_ema_multi_avg_fn(0.5)
        average = swa_utils.AveragedModel(run if wraps_compiled else model, multi_avg_fn=decay)
        run_average = average if wraps_compiled else compile_(average)
        for _ in range(2):
            seen += train(run, optimiser, loader, after_step=lambda: average.update_parameters(run))
            seen += evaluate(run_average, loader) + evaluate(run, loader)
        swa_utils.update_bn(loader, run_average)
        return seen, evaluate(run_average, loader), list(average.state_dict().values())

    alike(script)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@slow
def test_copies_and_checkpoints_of_a_compiled_model():
    def script(model, compile_):
        run, optimiser, loader = compile_(model), sgd(model), batches()
        seen = train(run, optimiser, loader) + evaluate(run, loader)
        state, copies = reloaded(run.state_dict()), [copy.deepcopy(run), reloaded(run)]
        seen += train(run, optimiser, loader) + evaluate(run, loader)
        for other in copies:
            seen += evaluate(other, loader) + train(other, sgd(other), loader)
        for assign in (False, True):
            run.load_state_dict(state if assign else copies[0].state_dict(), assign=assign)
            seen += evaluate(run, loader)
        return seen

    alike(script)


@slow
@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_channels_last_and_an_optimiser_that_writes_many_weights_at_once(kind):
    def script(model, compile_):
        run, seen = compile_(model.to(memory_format=torch.channels_last)), []
        optimiser = torch.optim.AdamW(model.parameters(), 0.01, **{kind: True})
        loader = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in batches()]
        for _ in range(2):
            seen += train(run, optimiser, loader) + evaluate(run, loader)
        return seen, [parameter.grad.stride() for parameter in model.parameters()]

    alike(script)


@slow
def test_a_model_that_compiles_itself_and_a_compiled_loss():
    class Model(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, x):
            return self.layers(x)

    def script(layers, compile_):
        model, loader = Model(layers), batches()
        if compile_ is COMPILE:
            model.compile(backend="tinyconv")
        criterion = compile_(nn.CrossEntropyLoss(label_smoothing=0.1))
        return train(model, sgd(model), loader, criterion), evaluate(model, loader)

    alike(script)


def test_a_compiled_function_calls_backward():
    """Dynamo is still watching for frames while the backward programs run."""

    def script(model, compile_):
        compile_(lambda x: model[0](x).square().mean().backward())(torch.randn(1, 3, 6, 6))
        return model[0].weight.grad

    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    alike(script)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1


@slow
@pytest.mark.parametrize("optimiser", [sgd, lambda model: torch.optim.Adam(model.parameters())])
def test_a_whole_step_is_compiled_with_its_optimiser(optimiser):
    def script(model, compile_):
        descent = optimiser(model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(descent, 0.8)

        @compile_
        def step(x, y):
            descent.zero_grad()
            loss = functional.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            descent.step()
            return loss.detach()

        losses = []
        for x, y in [*batches(), *batches()]:
            losses.append(step(x, y))
            schedule.step()
        return losses

    alike(script)


@slow
def test_lightning_fits_and_validates():
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model, self.losses = model, []

        def forward(self, x):
            return self.model(x)

        def training_step(self, batch, _):
            loss = functional.cross_entropy(self(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, _):
            loss = functional.cross_entropy(self(batch[0]), batch[1])
            self.log("validation loss", loss)
            return loss

        def on_train_batch_end(self, outputs, *_):
            self.losses.append(outputs["loss"])

        def on_validation_end(self):
            self.losses.append(self.trainer.callback_metrics["validation loss"])

        def configure_optimizers(self):
            return sgd(self)

    def script(model, compile_):
        classifier = Classifier(model)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        options = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
        trainer = lightning.Trainer(accelerator="cpu", **quiet, **options)
        trainer.fit(compile_(classifier), batches(), DataLoader(dataset(), 4))
        return classifier.losses

    alike(script)
