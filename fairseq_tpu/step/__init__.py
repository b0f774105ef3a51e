"""What runs on the devices: the forward pass, the update, and the state that they keep."""
