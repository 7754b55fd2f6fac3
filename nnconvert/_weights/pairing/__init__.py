"""Which tensor of one model is which of another, from names and shapes alone. Shared by copy and diff."""
