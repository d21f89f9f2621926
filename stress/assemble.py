"""Builds an engine from a spec, on any device and network."""

from hicache import HostTier
from kvcache import Device
from kvfence import DecodeWorker, PrefillWorker
from kvfence.worker import Wirer
from stress.backend import TIMEOUTS, Listener, Spec
from stress.engine import DecodeEngine, PrefillEngine
from stress.model import Model


def make_model(spec: Spec, device: Device) -> Model:
    return Model(spec.name, device, spec.num_pages, HostTier(spec.num_host_pages) if spec.num_host_pages else None)


def make_engine(spec: Spec, device: Device, network: Wirer, listener: Listener) -> PrefillEngine | DecodeEngine:
    model = make_model(spec, device)
    if spec.role == "prefill":
        return PrefillEngine(model, PrefillWorker(model.cache, network, timeouts=TIMEOUTS), listener)
    return DecodeEngine(model, DecodeWorker(model.cache, network, timeouts=TIMEOUTS), listener)
