"""Draws as the ``xarray.DataTree`` that ArviZ reads."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from ..joint.layout import Layout

if TYPE_CHECKING:
    import xarray


def to_datatree(layout: Layout, drawn: Mapping[str, Mapping[str, Tensor]]) -> xarray.DataTree:
    """``drawn`` has the groups whose first dimension is the draw. Those are one chain."""
    import xarray

    def group(sites: Mapping[str, Tensor], leading: list[str]) -> xarray.Dataset:
        variables = {
            name: (leading + _dims(layout, name, value.shape[len(leading) :]), value.cpu().numpy())
            for name, value in sites.items()
        }
        dataset = xarray.Dataset(variables, attrs={"inference_library": "pyro_ext"})
        return dataset.assign_coords({dim: range(size) for dim, size in dataset.sizes.items()})

    groups = {
        title: group({name: value[None] for name, value in sites.items()}, ["chain", "draw"])
        for title, sites in drawn.items()
        if sites
    }
    if layout.observed:
        groups["observed_data"] = group(layout.observed, [])
    return xarray.DataTree.from_dict(groups)


def _dims(layout: Layout, name: str, shape: tuple[int, ...]) -> list[str]:
    dims = [f"{name}_dim_{axis}" for axis in range(len(shape))]
    plates, event_dim = layout.placings[name]
    for plate in plates:
        # A deterministic site counts all of its dimensions as an event unless told otherwise, and
        # a log-likelihood has lost its event dimensions.
        for axis in (len(shape) - event_dim + plate.dim, len(shape) + plate.dim):
            if axis >= 0 and shape[axis] == plate.size:
                is_taken = plate.name in (*layout.placings, "chain", "draw")
                dims[axis] = f"{plate.name}_index" if is_taken else plate.name
                break
    return dims
