"""``fit``: from a model and its data to a posterior, in one call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from pyro.infer import ELBO
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..frame.search import Frame, find_frame
from ..guides.base import FramedGuide
from ..guides.partial import unblocked
from ..guides.posterior import Posterior
from ..joint.batches import Feed
from ..joint.log_joint import LogJoint
from ..joint.program import Model, Program, given_or_drawn, seeded
from .likelihood import maximise_likelihood, rows_of_a_flow
from .outcome import train
from .pairing import joint_and_guide, loss_for, pair
from .result import FitResult
from .step import Compile, check_schedule

MOST_SURVEYED = 200


def fit(
    model: Model,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    batches: Iterable[Any] | None = None,
    guide: Model | None = None,
    loss: ELBO | None = None,
    num_steps: int | None = None,
    seed: int | None = None,
    progress: bool = True,
    compile: Compile = "auto",
) -> FitResult:
    """Fit the posterior of ``model(*args, **model_kwargs)``, and learn the model's parameters.

    A model that has no latent and observes a ``flows.Flow`` is trained by maximum likelihood.
    Ctrl-C during training ends it early, and returns the best state so far.

    Args:
        model: A Pyro model.
        *args: Its arguments.
        model_kwargs: Its keyword arguments.
        batches: A ``DataLoader`` or any iterable of batches, which together are the data. A batch
            is a tensor, a tuple of them that comes before ``args``, or a dict of keyword arguments.
        guide: A guide for ``model``. This package's are fitted afresh, and others go on from where
            they stand. By default the one that suits the loss, or else ``AutoFlow(model)``.
        loss: One of this package's losses, or one of Pyro's ELBOs. By default the one that suits
            the guide, or else ``PathGradientELBO()``.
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
    check_pair(model, guide, loss)
    check_schedule(num_steps, compile)
    if batches is None and args and isinstance(args[0], DataLoader):
        raise TypeError("Pass a DataLoader as fit(model, batches=loader).")
    seed = given_or_drawn(seed)
    program = Program(model, args, dict(model_kwargs or {}))
    bar = tqdm(desc="Finding the frame", unit="step", disable=not progress)
    with bar, seeded(seed), torch.inference_mode(False):
        feed = None if batches is None else Feed(program, batches)
        if (rows := rows_of_a_flow(program, feed)) is not None:
            return maximise_likelihood(rows, guide, num_steps, compile, bar)
        joint, guide = joint_and_guide(program, feed, guide, loss)
        trainer = loss_for(guide, loss)
        trainer.check_model(joint)
        if isinstance(guide, FramedGuide):
            frame: Frame | None = guide.set_up(joint, learn_parameters=True)
            posterior: Posterior = guide.posterior
        else:
            posterior, trainer = pair(joint, guide, loss)
            frame = _survey(joint)
            posterior.learns_model = frame is None or not joint.is_swept
        outcome = train(guide, posterior, trainer, frame, num_steps, compile, bar)
        return FitResult(guide, posterior, trainer, outcome, int(torch.randint(2**62, ())))


def _survey(joint: LogJoint) -> Frame | None:
    """A small model's frame still shows its modes, and brings its parameters near their best."""
    size = joint.layout.dim + sum(leaf.numel() for leaf in joint.layout.leaves)
    if size > MOST_SURVEYED or joint.layout.unscored:
        return None
    return find_frame(joint, learn_parameters=True)


def check_pair(model: Model, guide: Any, loss: Any) -> None:
    if not callable(model):
        raise TypeError(f"model must be a callable Pyro model, not {type(model).__name__}.")
    if guide is not None and (isinstance(guide, type) or not callable(guide)):
        raise TypeError(f"guide must be a guide, such as AutoFlow(model), not {guide!r:.80}.")
    if isinstance(guide, FramedGuide) and model not in (guide.model, unblocked(guide.model)):
        raise ValueError("guide was built for another model. Build it from the model that you fit.")
    if loss is not None and not isinstance(loss, ELBO):
        raise TypeError(f"loss must be a loss, such as PathGradientELBO(), not {loss!r:.80}.")
