"""`MaskableDQN`: SB3's DQN, with masks in every action and every target."""
