"""``fit``: from a model and its data to a posterior, in one call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tqdm.auto import tqdm

from ..checks import require_count
from ..guides.base import FramedGuide
from ..guides.flows import AutoFlow
from ..joint.log_joint import LogJoint
from ..joint.program import Model, Program, seeded
from ..losses import PathGradientELBO
from .result import FitResult
from .step import Compile
from .training import Training


def fit(
    model: Model,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    guide: FramedGuide | None = None,
    loss: PathGradientELBO | None = None,
    num_steps: int | None = None,
    seed: int | None = None,
    progress: bool = True,
    compile: Compile = "auto",
) -> FitResult:
    """Fit the posterior of ``model(*args, **model_kwargs)``, and learn the model's parameters.

    Args:
        model: A Pyro model.
        *args: Its arguments.
        model_kwargs: Its keyword arguments.
        guide: One of this package's guides for ``model``, which is fitted afresh. By default
            ``AutoFlow(model)``.
        loss: By default ``PathGradientELBO()``.
        num_steps: Take this many optimiser steps. By default, stop once the posterior is good.
        seed: Fixes the fit and its draws. By default it comes from torch's generator.
        progress: Whether to show a progress bar.
        compile: ``"auto"`` traces the step, and compiles it with Inductor, when the steps to come
            repay that. ``True`` always does both, ``"trace"`` only traces, ``False`` does neither.

    >>> import pyro, pyro.distributions as dist
    >>> def model(y):
    ...     mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    ...     pyro.sample("y", dist.Normal(mu, 1.0), obs=y)
    >>> result = fit(model, torch.tensor(3.0), seed=0, progress=False)
    >>> result.converged, round(result.sample(10_000)["mu"].mean().item(), 1)
    (True, 1.5)
    """
    guide = AutoFlow(model) if guide is None else guide
    loss = PathGradientELBO() if loss is None else loss
    _check_arguments(model, guide, loss, num_steps, seed, compile)
    if seed is None:
        seed = int(torch.randint(2**62, ()))
    program = Program(model, args, dict(model_kwargs or {}))
    bar = tqdm(desc="Finding the frame", unit="step", disable=not progress)
    with bar, seeded(seed), torch.inference_mode(False):
        frame = guide.set_up(LogJoint.of(program, guide.init_loc_fn), learn_parameters=True)
        training = Training(guide, loss, frame.parameter_widths, compile, bar)
        training.parameters_settled = frame.parameters_settled
        if num_steps is None:
            ending = training.until_good()
        else:
            training.round(num_steps)
            ending = f"num_steps={num_steps} was reached"
        best, trouble = training.best, training.trouble()
        if frame.missed_modes:
            trouble = "the posterior has several modes, and the guide covers one"
        converged = best.is_good and training.parameters_settled and trouble is None
        verdict = "converged" if converged else f"not converged: {trouble or ending}"
        bar.set_description("Converged" if converged else "Not converged")
        return FitResult(
            guide,
            training.losses or [-best.elbo],
            converged,
            f"{verdict} after {len(training.losses)} steps ({best})"
            if converged
            else f"{verdict} ({best})",
            training.step.describe(),
            int(torch.randint(2**62, ())),
        )


def _check_arguments(
    model: Model, guide: Any, loss: Any, num_steps: Any, seed: Any, compile: Any
) -> None:
    if not isinstance(guide, FramedGuide):
        raise TypeError(
            f"guide must be a pyro_ext guide, such as AutoFlow(model), not {guide!r:.80}. "
            "Train other guides with pyro.infer.SVI."
        )
    if guide.model != model:
        raise ValueError("guide was built for another model. Build it from the model that you fit.")
    if not isinstance(loss, PathGradientELBO):
        raise TypeError(
            f"loss must be a pyro_ext loss, such as PathGradientELBO(), not {loss!r:.80}."
        )
    for name, value in (("num_steps", num_steps), ("seed", seed)):
        if value is not None:
            require_count(name, value, minimum=0)
    if not isinstance(compile, bool) and compile not in ("auto", "trace"):
        raise ValueError(f"compile must be 'auto', 'trace', True or False, not {compile!r}.")
