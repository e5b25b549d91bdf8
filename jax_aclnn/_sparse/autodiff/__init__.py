"""The transform that finds sparse gradients in an ordinary backward pass."""
