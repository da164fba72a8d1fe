"""Speculative decoding. docs/vllm-gaudi.md says why the adapter does it in the runner's place."""
