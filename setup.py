"""Maps the top-level folders under one import name, since `common` would collide with users' own modules."""

from setuptools import find_packages, setup

FOLDERS = {
    "dsa_indexer": "common",
    "dsa_indexer.cuda": "cuda_indexer",
    "dsa_indexer.hpu": "hpu_indexer",
    "dsa_indexer.integrations": "integrations",
    "dsa_indexer.scripts": "scripts",
    "dsa_indexer.warmup": "warmup",
}

setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{name}.{child}" for name, folder in FOLDERS.items() for child in find_packages(folder))],
    package_data={"dsa_indexer": ["py.typed"], "dsa_indexer.cuda.hopper": ["**/*.cu", "**/*.cuh"]},
    scripts=["scripts/start_gaudi_vllm_server.sh", "scripts/generate_warmup_cache.sh"],
)
