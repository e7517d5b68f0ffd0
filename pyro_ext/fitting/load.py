"""``load``: from a saved file and its model back to a result."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from pyro.infer import ELBO
from torch import Tensor

from ..analysis.assessment import Assessment
from ..devices import Device
from ..frame.rows import settle_rows
from ..guides.base import FramedGuide
from ..guides.posterior import FramedPosterior, Posterior
from ..joint.batches import Batches, Feed
from ..joint.log_joint import LogJoint
from ..joint.program import Model, Parameter, Program, seeded
from ..joint.row_joint import RowJoint
from ..objectives.base import assign
from . import archive
from .outcome import Outcome
from .pairing import check_pair, joint_and_guide, loss_for, pair
from .result import FitResult


def load(
    path: str | PathLike[str],
    model: Model,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    batches: Batches | None = None,
    guide: Any = None,
    loss: ELBO | None = None,
    device: Device | None = None,
) -> FitResult:
    """Read a result that ``FitResult.save`` wrote, and give the model its learned parameters.

    Args:
        path: The file.
        model: The model that was fitted.
        *args: The arguments that it was fitted with.
        model_kwargs: And the keyword arguments.
        batches: And the batches. After ``AutoAmortized``, any rows will do for all three.
        guide: A new guide like the one that was fitted. Needed only if that one had code of your
            own, or was not one of this package's.
        loss: Likewise for the loss, to resume with one of Pyro's or your own.
        device: As for ``fit``. It need not be the one that the result was fitted on.
    """
    check_pair(model, guide, loss)
    saved = archive.read(path)
    if guide is None and saved["guide"]["kind"] is None:
        raise ValueError(
            f"{path} holds the state of a guide of your own. Pass a new one as guide=."
        )
    guide = (
        archive.GUIDES[saved["guide"]["kind"]](model, **saved["guide"]["options"])
        if guide is None
        else guide
    )
    if loss is None and saved["loss"]["kind"] is not None:
        loss = archive.LOSSES[saved["loss"]["kind"]](
            saved["num_particles"], **saved["loss"]["options"]
        )
    with seeded(0), torch.inference_mode(False):
        program = Program(model, args, dict(model_kwargs or {})).to(device)
        if batches is not None:
            batches = batches if isinstance(batches, Feed) else Feed(program, batches)
            program = batches.shared
        if isinstance(guide, FramedGuide):
            joint = guide.joint_for(program, batches, saved["guide"]["state"])
        elif saved.get("by_rows"):
            joint = joint_and_guide(program, batches, guide, loss)[0]
        else:
            joint = LogJoint.of(program)
        _require_same("latent sites", saved["sites"], archive.site_shapes(joint))
        if isinstance(guide, FramedGuide):
            guide.restore(joint, saved["guide"]["state"])
            posterior: Posterior = guide.posterior
            trainer = loss_for(guide, loss)
        else:
            posterior, trainer = pair(joint, guide, loss)
            posterior.load_state_dict(saved["guide"]["state"])
        _restore_parameters(posterior, saved)
        if isinstance(posterior, FramedPosterior) and isinstance(posterior.joint, RowJoint):
            settle_rows(posterior.joint, posterior.whitening)
        trainer.load_state_dict(saved["loss"]["state"])
        trainer.bind(posterior)
    outcome, (seed, calls) = saved["outcome"], saved["seeds"]
    outcome |= {
        "losses": outcome["losses"].tolist(),
        "assessment": Assessment(**outcome["assessment"]),
    }
    result = FitResult(guide, posterior, trainer, Outcome(**outcome), seed)
    result._calls = calls
    return result


def _restore_parameters(posterior: Posterior, saved: dict[str, Any]) -> None:
    """They are put back as they were if the model then turns out to be another."""
    leaves, values = [], []
    for owner, live in (
        ("model", posterior.joint.layout.parameters),
        ("guide", archive.guide_parameters(posterior)),
    ):
        stored = saved[f"{owner}_parameters"]
        _require_same(f"{owner} parameters", _shapes(stored), _shapes(_leaves(live)))
        leaves += [live[name].leaf for name in stored]
        values += [value.to(live[name].leaf) for name, value in stored.items()]
    before = [leaf.detach().clone() for leaf in leaves]
    assign(leaves, values)
    like = posterior.family.base.origin
    found = archive.probe_densities(posterior, saved["probes"].to(like)).double().cpu()
    wanted = saved["probe_densities"]
    precision = 100 * max(torch.finfo(like.dtype).eps, torch.finfo(wanted.dtype).eps, 1e-9)
    if len(found) != len(wanted) or not torch.allclose(
        found, wanted.double(), precision, 0.01, equal_nan=True
    ):
        assign(leaves, before)
        raise ValueError(
            "The saved result is for another model or other data: the sites agree, but the density "
            "does not. Pass the model and the arguments that it was fitted with."
        )


def _require_same(what: str, saved: dict[str, list[int]], found: dict[str, list[int]]) -> None:
    if list(saved.items()) != list(found.items()):
        raise ValueError(
            f"The saved result is for another model. Its {what} are {saved}, not {found}."
        )


def _leaves(parameters: dict[str, Parameter]) -> dict[str, Tensor]:
    return {name: parameter.leaf for name, parameter in parameters.items()}


def _shapes(tensors: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in sorted(tensors.items())}
