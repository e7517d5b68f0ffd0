"""Choosing the loss that trains a guide in ``fit``, and the view that it takes of the guide."""

from __future__ import annotations

from typing import Any

from pyro import infer

from ..errors import NeedsPyroError
from ..guides.base import FramedGuide
from ..guides.implicit import AutoImplicit, AutoSemiImplicit
from ..guides.written import WrittenPosterior
from ..joint.log_joint import LogJoint
from ..losses.base import Loss
from ..losses.explicit import PathGradientELBO
from ..losses.implicit import DensityRatioELBO
from ..losses.semi_implicit import SemiImplicitELBO
from ..losses.stock import StockLoss

# These differ only in how they estimate the gradient of the plain ELBO.
PLAIN_ELBOS = {
    getattr(infer, f"{jit}{kind}_ELBO")
    for jit in ("", "Jit")
    for kind in ("Trace", "TraceGraph", "TraceEnum", "TraceMeanField")
}


def loss_for(guide: Any, wanted: infer.ELBO | None) -> Loss:
    if isinstance(wanted, Loss):
        return wanted
    if wanted is None and isinstance(guide, AutoImplicit):
        return DensityRatioELBO()
    if wanted is None and isinstance(guide, AutoSemiImplicit):
        return SemiImplicitELBO()
    if wanted is None:
        return PathGradientELBO()
    if type(wanted) in PLAIN_ELBOS:
        # One particle is Pyro's default, and no choice of the user's.
        return PathGradientELBO(wanted.num_particles if wanted.num_particles > 1 else None)
    return StockLoss(wanted, guide)


def pair(joint: LogJoint, guide: Any, wanted: infer.ELBO | None) -> tuple[WrittenPosterior, Loss]:
    """For a guide that is not this package's. Pyro trains what our own losses cannot."""
    assert not isinstance(guide, FramedGuide)
    loss = loss_for(guide, wanted)
    if not isinstance(loss, StockLoss):
        try:
            return WrittenPosterior(joint, guide, loss.needs), loss
        except NeedsPyroError:
            if isinstance(wanted, Loss):
                raise
    stock = infer.TraceEnum_ELBO() if joint.layout.discrete else infer.Trace_ELBO()
    return WrittenPosterior(joint, guide, None), StockLoss(wanted or stock, guide)
