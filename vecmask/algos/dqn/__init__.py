"""SB3's DQN on the fused learner, and the same with masks in every action and every target."""
