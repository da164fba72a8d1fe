"""What start_gaudi_vllm_server.sh and generate_warmup_cache.sh run."""
