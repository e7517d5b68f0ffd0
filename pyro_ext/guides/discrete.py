"""The discrete latents that a guide supplies."""

from dataclasses import replace
from typing import Any

from pyro import poutine
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from ..joint.layout import Layout, inspect
from ..joint.log_joint import LogJoint


def draw_discrete(
    joint: LogJoint, points: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Tensor], Tensor | float, Layout]:
    """Values from their exact conditional, their log probability, and the layout that they fit.

    Any ELBO is then that of the continuous latents alone.
    """
    names, layout = joint.own_discrete, joint.layout
    is_enumerating = any(isinstance(handler, EnumMessenger) for handler in _PYRO_STACK)
    if not names or (is_enumerating and all(layout.discrete[name].is_marked for name in names)):
        return {}, 0.0, layout  # If there are any, TraceEnum_ELBO sums them out itself.
    program = replace(joint.program, args=args, kwargs=kwargs)
    if not joint.program.equals(program):
        other = None if poutine.get_mask() is False else inspect(program)
        if other is None or other.order != layout.order:
            # A prediction concerns new rows, whose labels come from the prior.
            names = [name for name in names if not layout.discrete[name].is_local]
        else:
            layout = (
                layout
                if layout.cases
                else replace(layout, discrete=other.discrete, placings=other.placings)
            )
            joint = joint.replace(program=program, layout=layout)
    if not names:
        return {}, 0.0, layout
    values, log_prob = joint.map(joint.draw_discrete, points)
    return {name: values[name] for name in names if name in values}, log_prob, layout
