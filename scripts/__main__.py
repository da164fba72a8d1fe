import sys

from dsa_indexer.scripts.cli import main

sys.exit(main())
