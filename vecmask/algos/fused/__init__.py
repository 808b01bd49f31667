"""Small MLPs in NumPy, with gradients derived by hand.

On a net of this size, nearly all of torch's time goes into dispatching and recording operations, not into
arithmetic. The torch policy stays the owner of the weights: acting reads its tensors in place, and an update
copies them out and back. Start reading at `ppo_update.py`.
"""
