"""Each framework's classes and containers, as calls into the layers."""
