"""The software and hardware that a report was made on."""

import os
import platform

from dsa_indexer import Indexer
from dsa_indexer.warmup.facts import software_versions

VARIABLES = ("PT_HPU_LAZY_MODE", "PT_ENABLE_INT64_SUPPORT", "PT_HPU_USE_EAGER_FALLBACK", "TRITON_INTERPRET")


def describe_environment(indexer: Indexer) -> dict[str, str]:
    return {
        **software_versions(),
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs",
        **{name: os.environ[name] for name in VARIABLES if name in os.environ},
        "device": indexer.runtime.platform.chip(),
        "backend": indexer.backend,
        "reason": indexer.reason,
    }
