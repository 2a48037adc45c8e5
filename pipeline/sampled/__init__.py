"""The parts of tasks that sample replies: rollouts, their rewards and files, and what is made of them."""
