"""Replaying a traced function as a CUDA graph, so that all of its kernels take one launch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .recording import TensorFunction

WARM_UP_CALLS = 3


class Captured:
    """An input that both examples share is read where it lives. The others are copied in."""

    @torch.no_grad()
    def __init__(
        self, function: TensorFunction, first: Sequence[Tensor], second: Sequence[Tensor]
    ) -> None:
        self.function = function
        self.stays = [one is other for one, other in zip(first, second, strict=True)]
        self.inputs = [
            x if stays else x.clone() for x, stays in zip(first, self.stays, strict=True)
        ]
        if len({x.device for x in self.inputs}) > 1:
            raise RuntimeError("some of its data are not on the GPU")
        self.graph = self.capture()

    def capture(self) -> torch.cuda.CUDAGraph:
        with torch.cuda.device(self.inputs[0].device):
            # Libraries set up their workspaces on first use, which must not be captured.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(WARM_UP_CALLS):
                    self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.outputs = self.function(*self.inputs)
        return graph

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        changed = [
            (own, given, stays)
            for own, given, stays in zip(self.inputs, inputs, self.stays, strict=True)
            if own is not given
        ]
        if any(stays for *_, stays in changed):  # Copying would overwrite the caller's tensor.
            return self.function(*inputs)
        for own, given, _ in changed:
            own.copy_(given)
        self.graph.replay()
        # The next replay overwrites the graph's own.
        copies = [torch.empty_like(output) for output in self.outputs]
        torch._foreach_copy_(copies, list(self.outputs))
        return copies


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"
