"""Find an env's action mask, bring it to one form, and check it. Loads no torch."""
