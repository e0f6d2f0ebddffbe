"""`inspect`: how two models differ, layer by layer."""
