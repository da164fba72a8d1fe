"""Buckets for a Gaudi server: designing them, their file, and those that Intel's packages make."""

from dsa_indexer.warmup.server_buckets.bucket_file import read_bucket_file, write_bucket_file
from dsa_indexer.warmup.server_buckets.bucket_set import BucketSet, token_totals
from dsa_indexer.warmup.server_buckets.design import design_buckets
from dsa_indexer.warmup.server_buckets.limits import ServerLimits
from dsa_indexer.warmup.server_buckets.steps import Steps
from dsa_indexer.warmup.server_buckets.upstream.installed import installed_manager_buckets
from dsa_indexer.warmup.server_buckets.upstream.old_fork import old_fork_buckets
from dsa_indexer.warmup.server_buckets.upstream.strategies import strategy_buckets

__all__ = [
    "BucketSet",
    "ServerLimits",
    "Steps",
    "design_buckets",
    "installed_manager_buckets",
    "old_fork_buckets",
    "read_bucket_file",
    "strategy_buckets",
    "token_totals",
    "write_bucket_file",
]
