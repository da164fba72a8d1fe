"""The transformers integration, against whichever release of transformers is on the path."""
