"""An engine without a model: vLLM's real scheduler and connector plumbing over real KV tensors.

It drives any v1 connector, in the GPU runner's call order, on a machine with or without a GPU.
Importing this package picks vLLM's platform, so import it before vLLM.
"""

import os

import torch

from kvferry.bench import nogpu

if not torch.cuda.is_available():
    os.environ.update(nogpu.ENVIRONMENT)
