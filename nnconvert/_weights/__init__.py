"""What is done to tensors: transforms, pairing, statistics and writing."""
