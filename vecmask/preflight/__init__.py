"""Check a `RunConfig` before anything is started or written, and fill in its `Plan`.

The stages go from cheap to expensive: static rules, a probe of the real env, rules on what the probe saw,
and the model check. Only the last one loads torch.
"""
