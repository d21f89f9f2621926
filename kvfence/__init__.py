"""The parts assembled: prefill and decode workers over fenced caches, and what routes, watches and probes them.

The monitors, the reference engine and the engines' adapters are packages of their own.
"""

from kvfence.canary import BadReference, Canary, CanaryReference, CanaryReport, Diagnosis, Observation, Prober, diagnose
from kvfence.decode import DecodeRequest, DecodeWorker
from kvfence.metrics import Metrics, MonitorMetrics
from kvfence.prefill import PrefillJob, PrefillWorker
from kvfence.router import NoWorker, Placement, Router
from kvfence.sampler import SamplerReport, audit_sampler
from transport import Network, Timeouts, TransferError

__all__ = [
    "BadReference",
    "Canary",
    "CanaryReference",
    "CanaryReport",
    "DecodeRequest",
    "DecodeWorker",
    "Diagnosis",
    "Metrics",
    "MonitorMetrics",
    "Network",
    "NoWorker",
    "Observation",
    "Placement",
    "PrefillJob",
    "PrefillWorker",
    "Prober",
    "Router",
    "SamplerReport",
    "Timeouts",
    "TransferError",
    "audit_sampler",
    "diagnose",
]
