"""Give a caller's process back as it was."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch

# Detectron2's event storage and the random generators are global, so threads take turns.
_ONE_AT_A_TIME = threading.RLock()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Restore the random generators and PyTorch's switches afterwards."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.enable_grad())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        # There is no getter. The probe also starts PyTorch's threads, which could otherwise
        # inherit the flag for good.
        flushing = not (torch.full((2**17,), 1e-30) * 1e-10).any()
        stack.callback(torch.set_flush_denormal, flushing)
        # Dead channels of pretrained ResNets have subnormal gradients, which are slow on a CPU.
        torch.set_flush_denormal(True)
        yield
