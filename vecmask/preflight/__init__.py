"""Check a `RunConfig` before anything is started or written, and fill in its `Plan`.

The stages go from cheap to dear: static rules, a probe of one real env, rules on what the probe saw, and a
rehearsal of the model. Only the last one loads torch.
"""
