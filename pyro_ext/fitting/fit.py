"""``fit``: from a model and its data to a posterior, in one call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tqdm.auto import tqdm

from ..checks import require_count
from ..guides.base import FramedGuide
from ..guides.implicit import AutoImplicit, AutoSemiImplicit
from ..guides.posterior import Posterior
from ..guides.written import WrittenPosterior
from ..joint.log_joint import LogJoint
from ..joint.program import Model, Program, seeded
from ..losses.base import Loss
from ..losses.explicit import PathGradientELBO, VariationalContrastiveDivergence
from ..losses.implicit import DensityRatioELBO
from ..losses.semi_implicit import SemiImplicitELBO
from .result import FitResult
from .step import Compile
from .training import Training


def fit(
    model: Model,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    guide: Model | None = None,
    loss: Loss | None = None,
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
        guide: A guide for ``model``. This package's are fitted afresh, and others go on from where
            they stand. By default the one that suits the loss, or else ``AutoFlow(model)``.
        loss: By default the one that suits the guide, or else ``PathGradientELBO()``.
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
    _check_arguments(model, guide, loss, num_steps, seed, compile)
    loss = _default_loss(guide) if loss is None else loss
    guide = loss.default_guide(model) if guide is None else guide
    if seed is None:
        seed = int(torch.randint(2**62, ()))
    program = Program(model, args, dict(model_kwargs or {}))
    bar = tqdm(desc="Finding the frame", unit="step", disable=not progress)
    with bar, seeded(seed), torch.inference_mode(False):
        joint = LogJoint.of(program, guide.init_loc_fn if isinstance(guide, FramedGuide) else None)
        loss.check_model(joint)
        if isinstance(guide, FramedGuide):
            frame = guide.set_up(joint, learn_parameters=True)
            posterior: Posterior = guide.posterior
            grow, widths, settled = guide.grow, frame.parameter_widths, frame.parameters_settled
        else:
            frame, posterior = None, WrittenPosterior(joint, guide, loss.needs)
            grow, widths, settled = lambda: False, [], not joint.layout.leaves

        def begin(loss: Loss, untrained: bool) -> Training:
            loss.bind(posterior)
            training = Training(posterior, grow, loss, widths, compile, bar, untrained)
            training.parameters_settled = settled
            return training

        if isinstance(loss, VariationalContrastiveDivergence) and num_steps is None:
            # Far from the posterior the ELBO's gradient is much the cheaper and clearer guide.
            warm_up = begin(PathGradientELBO(), untrained=frame is not None)
            warm_up.until_good()
            training = begin(loss, untrained=frame is not None and not warm_up.losses)
            training.must_train = bool(warm_up.losses)
        else:
            training = begin(loss, untrained=frame is not None)
        if num_steps is None:
            ending = training.until_good()
        else:
            training.round(num_steps)
            ending = f"num_steps={num_steps} was reached"
        best, trouble = training.best, training.trouble()
        if frame and frame.missed_modes:
            trouble = "the posterior has several modes, and the guide covers one"
        converged = best.is_good and training.parameters_settled and trouble is None
        verdict = "converged" if converged else f"not converged: {trouble or ending}"
        bar.set_description("Converged" if converged else "Not converged")
        return FitResult(
            guide,
            posterior,
            loss.refinement(posterior),
            training.losses or [-best.elbo],
            converged,
            f"{verdict} after {len(training.losses)} steps ({best})"
            if converged
            else f"{verdict} ({best})",
            training.step.describe(),
            int(torch.randint(2**62, ())),
        )


def _default_loss(guide: Any) -> Loss:
    if isinstance(guide, AutoImplicit):
        return DensityRatioELBO()
    return SemiImplicitELBO() if isinstance(guide, AutoSemiImplicit) else PathGradientELBO()


def _check_arguments(
    model: Model, guide: Any, loss: Any, num_steps: Any, seed: Any, compile: Any
) -> None:
    if guide is not None and (isinstance(guide, type) or not callable(guide)):
        raise TypeError(f"guide must be a guide, such as AutoFlow(model), not {guide!r:.80}.")
    if isinstance(guide, FramedGuide) and guide.model != model:
        raise ValueError("guide was built for another model. Build it from the model that you fit.")
    if loss is not None and not isinstance(loss, Loss):
        suitable = type(_default_loss(guide)).__name__
        raise TypeError(f"loss must be a pyro_ext loss, such as {suitable}(), not {loss!r:.80}.")
    for name, value in (("num_steps", num_steps), ("seed", seed)):
        if value is not None:
            require_count(name, value, minimum=0)
    if not isinstance(compile, bool) and compile not in ("auto", "trace"):
        raise ValueError(f"compile must be 'auto', 'trace', True or False, not {compile!r}.")
