"""The vLLM plugin. vLLM loads this module in every process, so until the switch is on it imports nothing."""
