# NIXL and Mooncake, for benchmarks/transfer.py. Their dependencies would bring in CUDA and torch.
pip install --no-deps nixl==1.6.0 nixl-cu12==1.6.0 mooncake-transfer-engine-non-cuda==0.3.15
