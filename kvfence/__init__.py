"""The parts assembled: prefill and decode workers over fenced caches."""

from kvfence.decode import DecodeRequest, DecodeWorker
from kvfence.prefill import PrefillJob, PrefillWorker
from transport import Network, Timeouts, TransferError

__all__ = ["DecodeRequest", "DecodeWorker", "Network", "PrefillJob", "PrefillWorker", "Timeouts", "TransferError"]
