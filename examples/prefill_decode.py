"""A prefill engine and a decode engine in two processes. The "model" stores each token's id as its K and V."""

import multiprocessing

import numpy as np

from hicache import HostTier
from kvcache import HostDevice, KVCache, Layout
from kvfence import DecodeWorker, PrefillWorker

LAYOUT = Layout.mha(num_layers=2, num_kv_heads=2, head_dim=8, dtype="fp32")
PROMPT = list(range(100))


def prefill_engine(pipe):
    cache = KVCache(64, 16, layout=LAYOUT, device=HostDevice(), tier=HostTier(256))
    with PrefillWorker(cache) as worker:
        pipe.send(worker.address)
        job = worker.begin("request-1", PROMPT)
        start = job.seq.cached_tokens
        slots, kv = job.seq.slots(start, len(PROMPT)), np.array(PROMPT[start:])[:, None, None]
        for layer in range(LAYOUT.num_layers):
            for name in ("k", "v"):
                plane = cache.array(layer, name)  # waits for this layer's load, if any; `tensor` gives torch's view
                plane[slots // cache.page_size, slots % cache.page_size] = kv
            job.send(layer=layer)  # goes out while the next layer computes
        job.finish(b"first token")
        while not pipe.poll():  # an engine polls once a step, for as long as it runs
            worker.poll(wait_s=0.01)


def decode_engine(prefill_address):
    cache = KVCache(64, 16, layout=LAYOUT, device=HostDevice())
    with DecodeWorker(cache) as worker:
        request = worker.receive("request-1", PROMPT, prefill_address, timeout_s=60)
        while not worker.poll(wait_s=0.01):  # request.abort() is safe at any moment
            pass
        if request.error:
            raise request.error
        keys = np.concatenate(cache.array(1, "k")[cache.block_table([request.seq])[0]])
        print(request.metadata, "and", len(request.seq), "tokens, intact:", keys[:100, 0, 0].tolist() == PROMPT)
        print("the next token goes to slot", cache.step([request.seq], [100])[0])
        request.seq.release()


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    prefill = multiprocessing.get_context("spawn").Process(target=prefill_engine, args=(theirs,), daemon=True)
    prefill.start()
    decode_engine(ours.recv())
    ours.send("stop")
    prefill.join()
