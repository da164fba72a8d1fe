"""Several cards: wrappers that divide a step among ranks. Every rank plans the same whole step."""
