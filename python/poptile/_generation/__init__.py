"""`generate` for the models of `transformers`, which is imported only once such a model is met.

The library's own loop runs on the host, with its processors, stopping criteria and streamers. It
gets a stand-in for the model, whose `forward` runs two programs that share the chips: one reads the
prompt, and one decodes a token. Their cache of keys and values never leaves the tiles.
"""

from poptile._generation.stand_in import generating

__all__ = ["generating"]
