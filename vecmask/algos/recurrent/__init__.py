"""`MaskableRecurrentPPO`: sb3-contrib's policies and update, with masks."""
