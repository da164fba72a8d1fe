"""Estimates a layer's time on a Gaudi card from its traced programs. No card has confirmed any figure from here."""
