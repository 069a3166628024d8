"""The part of meshdog that runs inside the trainer. It uses only the standard library, and never imports torch.

`calls` is the public API. The first call creates a `client`, whose background thread runs the `sampler` three to ten
times a second. Each run is a *tick*. Beats and ticks write to cells of `shared_memory`, which the daemon reads.
Everything else is sent through the `connection`.
"""
