"""Every guide, loss and model on the device of its data: a pretend one, or that of ``--device``."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import FLOW_GUIDES, assert_moments, fit
from pretend_gpu import DEVICE, pretend_gpu
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_ext
from pyro_ext import flows
from pyro_ext.fitting import networks, step, training
from pyro_ext.joint import capture
from pyro_ext.models import BernoulliHead, NormalHead

LOSSES = [
    pyro_ext.DensityRatioELBO,
    pyro_ext.DenoisingELBO,
    pyro_ext.SemiImplicitELBO,
    pyro_ext.UnbiasedImplicitELBO,
    pyro_ext.VariationalContrastiveDivergence,
]


@pytest.fixture
def device(request, monkeypatch):
    """Any step that makes the host wait for the device fails its test, if it is traced."""
    name = request.config.getoption("--device")

    @contextmanager
    def no_waiting(operators):
        if operators is None:
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        else:
            operators.waits.clear()
            yield
            assert operators.waits == []

    def watched(call, operators):
        def take_step(self, *args):
            with nullcontext() if self.mode == "eager" else no_waiting(operators):
                return call(self, *args)

        return take_step

    with nullcontext() if name else pretend_gpu() as operators:
        for kind in (step.Step, networks.NetworkStep):
            monkeypatch.setattr(kind, "__call__", watched(kind.__call__, operators))
        yield torch.empty(0, device=name or DEVICE).device


def fitted(device, model, *args, num_steps=2, **options):
    result = fit(model, *args, num_steps=num_steps, compile="trace", **options)
    assert result.execution.startswith("traced, as a CUDA" if device.type == "cuda" else "traced")
    assert torch.tensor(result.losses).isfinite().all()
    return result


def on(device, *values):
    return torch.tensor(values).to(device)


def hierarchy(y):
    """Its plain numbers must follow the data to their device."""
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mu, 1.0)), 1.0), obs=y)


@pytest.mark.parametrize(
    ("guide", "loss"),
    [*((guide, None) for guide in [*FLOW_GUIDES, AutoNormal]), *((None, x) for x in LOSSES)],
)
def test_each_guide_and_loss(device, guide, loss, monkeypatch):
    monkeypatch.setattr(training, "PEAK_RATE", 0.01)
    y = on(device, 1.0, 3.0)
    result = fitted(device, hierarchy, y, guide=guide and guide(hierarchy), loss=loss and loss(16))
    draws = result.sample(4000)["mu"]
    assert draws.device == device
    if guide is not AutoNormal:
        assert_moments(draws.cpu(), 1.0, 0.5**0.5)


def awkward(x, y):
    """Constraints, a factorisation, a discrete site and a parameter."""
    length = pyro.sample("length", dist.Gamma(4.0, 4.0))
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(2)))
    kernel = (-((x[:, None] - x) / length).abs()).exp()
    white = pyro.sample("white", dist.Normal(0.0, 1.0).expand([len(x)]).to_event(1))
    field = torch.linalg.cholesky(kernel) @ white + pyro.param("level", lambda: torch.zeros(()))
    with pyro.plate("rows", len(y)):
        label = pyro.sample("label", dist.Categorical(shares))
        pyro.sample("y", dist.Normal(field, 1.0 + label), obs=y)


def two_modes(y):
    pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 2.0)).square(), 0.3), obs=y)


def slopes(y):
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    with pyro.plate("groups", len(y)):
        a, b = (pyro.sample(name, dist.Normal(0.0, scale)) for name in "ab")
        pyro.sample("y", dist.Normal(a + b, 1.0), obs=y)


def image(y):
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    field = pyro.sample("field", dist.Normal(level, 1.0).expand(y.shape).to_event(2))
    pyro.sample("y", dist.Normal(field, 1.0).to_event(2), obs=y)


def subsampled(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y), subsample_size=50) as rows:
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mu, 1.0)), 1.0), obs=y[rows])


@pytest.mark.parametrize(
    ("model", "shapes", "options"),
    [
        (awkward, [3, 3], {}),
        (two_modes, [()], {}),
        (slopes, [20], {}),
        (image, [(4, 4)], {"images": "field", "num_layers": 2}),
        (subsampled, [2100], {}),
    ],
)
def test_each_kind_of_model(device, model, shapes, options):
    data = [(3 + torch.rand(shape)).to(device) for shape in shapes]
    result = fitted(device, model, *data, guide=pyro_ext.AutoFlow(model, **options))
    assert {draws.device for draws in result.sample(3).values()} == {device}


def test_after_the_fit(device, tmp_path):
    y = on(device, 1.0, 3.0)
    result = fit(hierarchy, y)
    assert result.converged
    assert result.predict(5)["y"].device == device
    assert "mu" in str(result.summary())
    assert result.diagnose().effective_share > 0.9
    result.save(tmp_path / "result")
    loaded = pyro_ext.load(tmp_path / "result", hierarchy, y.cpu())
    assert_moments(loaded.sample(10_000)["mu"], 1.0, 0.5**0.5)


@pytest.mark.parametrize("loss", [Trace_ELBO, pyro_ext.PathGradientELBO])
def test_svi(device, loss):
    y, guide = on(device, 1.0, 3.0), pyro_ext.AutoFlow(hierarchy, num_layers=1)
    svi = SVI(hierarchy, guide, pyro.optim.SGD({"lr": 1e-3}), loss())
    with device if loss is Trace_ELBO else nullcontext():  # Pyro itself runs the model there.
        losses = [svi.step(y) for _ in range(13)]
    assert max(losses) - min(losses) < 0.1
    assert guide.median()["mu"].device == device


@pytest.mark.parametrize(
    ("family", "loss"),
    [
        *((family, None) for family in ("gaussian", "planar", "radial", "nice", "realnvp", "glow")),
        *zip(["implicit"] * 2 + ["semi_implicit"] * 2 + ["gaussian"], LOSSES, strict=True),
    ],
)
def test_each_encoder(device, family, loss):
    decoder = nn.Linear(2, 120).to(device)

    def model(x):
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(decoder(z), 1.0).to_event(1), obs=x)

    x = torch.randn(8, 120).to(device)
    guide = pyro_ext.AutoAmortized(model, family, hidden_dim=4)
    result = fitted(device, model, x, guide=guide, loss=loss and loss())
    assert result.infer(2, x[:3])["z"].device == device


@pytest.mark.parametrize("kind", [flows.NICE, flows.RealNVP, flows.Glow])
def test_each_flow(device, kind):
    flow = kind((1, 4, 4), levels=4, num_layers=2, hidden_dim=4).to(device)

    def model(x):
        pyro.module("flow", flow)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", flow(), obs=x)

    x = torch.randint(4, (16, 1, 4, 4)).to(device)
    # Batch normalisation keeps a step eager.
    (fit if kind is flows.RealNVP else partial(fitted, device))(model, x, num_steps=2)
    assert flow().sample().device == flow.bits_per_dim(x).device == device


def test_transcoder_and_gsn(device):
    x, options = torch.rand(20, 6).round().to(device), {"num_steps": 2, "compile": "trace"}
    vae = pyro_ext.VariationalTranscoder(NormalHead(6, 2), BernoulliHead(2, 6)).to(device)
    vae.fit(x, progress=False, **options)
    gsn = pyro_ext.VariationalGSN(vae, data_dim=6, hidden_dim=4).to(device)
    gsn.fit(x, progress=False, **options)
    assert vae.transcode(x).device == gsn.sample_chain(x, 2).device == device


@pytest.mark.parametrize("likelihood", ["gaussian", "categorical"])
@pytest.mark.parametrize("posterior", ["gaussian", "dropout"])
def test_bayesian_network(device, likelihood, posterior):
    x, is_real = torch.randn(20, 2).to(device), likelihood == "gaussian"
    module = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1 if is_real else 2))
    network = pyro_ext.BayesianNetwork(module.to(device), likelihood, posterior=posterior)
    network.fit(x, x[:, 0] if is_real else (x[:, 0] > 0).long(), num_steps=2, compile="trace")
    assert network.predict(x, num_draws=4, matrices=not is_real).epistemic.device == device


def test_the_pretend_gpu_notices_mixing_and_waiting():
    with pretend_gpu() as operators:
        x = torch.ones(2).to(DEVICE)
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(2)
        operators.waits.clear()
        assert x.sum().item() == 2
        assert len(operators.waits) == 1


class ImitatedGraph:
    """Like a CUDA graph, it reads and writes only the tensors that it saw while capturing."""

    def __init__(self, captured):
        self.captured = captured

    def replay(self):
        results = self.captured.function(*self.captured.inputs)
        torch._foreach_copy_(list(self.captured.outputs), list(results))


def test_a_captured_step_takes_the_same_steps(monkeypatch):
    def imitate(captured):
        captured.outputs = [x.clone() for x in captured.function(*captured.inputs)]
        return ImitatedGraph(captured)

    y = torch.tensor(4.0)
    wanted = fit(two_modes, y, num_steps=20, compile="trace")
    monkeypatch.setattr(step, "can_capture", lambda device: True)
    refused = fit(two_modes, y, num_steps=20, compile="trace")
    assert "traced, with no CUDA graph as it computes on the CPU" in refused.execution
    monkeypatch.setattr(step.Traced, "uses_the_host", property(lambda _: False, lambda *_: None))
    monkeypatch.setattr(capture.Captured, "capture", imitate)
    result = fit(two_modes, y, num_steps=20, compile="trace")
    assert result.execution.startswith("traced, as a CUDA graph")
    assert result.losses == refused.losses == wanted.losses
