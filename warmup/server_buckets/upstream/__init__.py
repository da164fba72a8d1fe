"""Mirrors how vllm-gaudi and Intel's older fork make and use buckets. It changes only when they do."""
