"""The learning-rate scales that a file records, and the health of its tensors."""
