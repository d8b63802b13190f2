"""The device pool: numbered devices that one holder at a time can lease, across processes.

Importing this package does not import torch.
"""

from abele.devices.locks import Holder
from abele.devices.pool import DevicesUnavailable, Lease, acquire, device_names, holders, pool_size

__all__ = [
    "DevicesUnavailable",
    "Holder",
    "Lease",
    "acquire",
    "device_names",
    "holders",
    "pool_size",
]
